"""Follows docs/tutorial.md: its programs are those in examples/tutorial, and its commands print what it shows."""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

KEELMQ = Path(os.environ["KEELMQ"])
BLOCKS: list[tuple[str, str]] = re.findall(r"^```(\w+)\n(.*?)^```", Path("docs/tutorial.md").read_text(), re.MULTILINE | re.DOTALL)


class Tutorial(unittest.TestCase):
    def test_the_programs_are_the_examples(self) -> None:
        patterns = ["rust/src/bin/*.rs", "java/src/main/java/*.java"]
        sources = [path.read_text() for pattern in patterns for path in Path("examples/tutorial").glob(pattern)]
        shown = [text for language, text in BLOCKS if language in ("rust", "java")]
        self.assertEqual(len(shown), len(sources))
        for text in shown:
            self.assertTrue(any(source.endswith(text) for source in sources), text)

    def test_the_commands_print_what_is_shown(self) -> None:
        data = self.enterContext(tempfile.TemporaryDirectory())
        serve = [KEELMQ, "serve", "--data", f"{data}/QM1", "--listen", "127.0.0.1:0"]
        broker = self.enterContext(subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True))
        self.addCleanup(broker.terminate)
        assert broker.stdout
        address = broker.stdout.readline().split()[-1]
        # The programs take the TCP address, and MQSC needs the socket.
        setup = f'keelmq() {{ "{KEELMQ}" "$@" --server unix:{data}/QM1/keelmq.sock; }}; export KEELMQ_SERVER={address}\n'
        session = "".join(text for language, text in BLOCKS if language == "console")
        for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            if command.startswith("export "):
                setup += command + "\n"
                continue
            ran = subprocess.run(["bash", "-c", setup + command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
            self.assertEqual(ran.returncode, 0, ran.stdout)
            printed = re.sub(r"\x1b\[0m", "", ran.stdout)
            if "consumer" in command.lower():
                self.assertCountEqual(printed.splitlines(), shown, command)
            else:
                self.assertRegex(printed, "(?s)" + ".*".join(map(re.escape, "\n".join(shown).split("…"))), command)


if __name__ == "__main__":
    unittest.main()
