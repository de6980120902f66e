"""The REST routes through pymqrest at its defaults, and against their OpenAPI file. `run` sets the environment."""

import os
import re
import unittest

import requests
from openapi_spec_validator import validate
from openapi_spec_validator.readers import read_from_filename
from pymqrest import BasicAuth, EnsureAction, MQRESTCommandError, MQRESTSession

URL = os.environ["HTTP_URL"]
LOGIN = ("admin", os.environ["ADMIN_PASSWORD"])


class RestTest(unittest.TestCase):
    def setUp(self) -> None:
        self.session = MQRESTSession(f"{URL}/ibmmq/rest/v2", "QM1", credentials=BasicAuth(*LOGIN))

    def test_displays_have_only_keys_that_the_client_knows(self) -> None:
        session = self.session
        session.define_qlocal("REST.Q")
        session.define_channel("REST.C", {"channel_type": "RCVR"})
        self.assertEqual(session.display_qmgr()["queue_manager_name"], "QM1")
        self.assertEqual(session.display_qmstatus()["queue_manager_name"], "QM1")
        self.assertEqual(session.display_qstatus("REST.Q")[0]["current_queue_depth"], 0)
        self.assertEqual(session.display_chstatus("REST.C")[0]["channel_status"], "INACTIVE")
        for kind in ["queue", "channel", "listener", "topic", "process", "namelist", "conn"]:
            with self.subTest(kind):
                self.assertTrue(getattr(session, f"display_{kind}")("*"))
        empty = session.display_queue("REST.Q*", where="current_queue_depth EQ 0")
        self.assertEqual([queue["queue_name"] for queue in empty], ["REST.Q"])

    def test_the_displays_with_a_key_that_the_client_lacks_work_without_strict_mapping(self) -> None:
        url = f"{URL}/ibmmq/rest/v2"
        session = MQRESTSession(url, "QM1", credentials=BasicAuth(*LOGIN), mapping_strict=False)
        for kind in ["sub", "authinfo", "chlauth", "comminfo", "service"]:
            with self.subTest(kind):
                self.assertTrue(getattr(session, f"display_{kind}")("*"))

    def test_an_object_is_defined_changed_and_deleted(self) -> None:
        session = self.session
        steps = [(10, EnsureAction.CREATED), (10, EnsureAction.UNCHANGED), (20, EnsureAction.UPDATED)]
        for depth, action in steps:
            self.assertEqual(session.ensure_qlocal("REST.E", {"max_queue_depth": depth}).action, action)
        session.delete_qlocal("REST.E", {"purge": "yes"})
        with self.assertRaises(MQRESTCommandError):
            session.display_queue("REST.E")

    def test_flags_are_written_as_ibm_does_and_own_keys_come_when_asked_for(self) -> None:
        session = MQRESTSession(f"{URL}/ibmmq/rest/v3", "QM1", credentials=BasicAuth(*LOGIN), map_attributes=False)
        session.define_qlocal("REST.F", {"noshare": "yes", "trigger": "yes"})
        shown = session.display_queue("REST.F")[0]
        self.assertEqual([shown.get(key) for key in ["noshare", "trigger", "share", "lease"]], ["yes", "yes", None, None])
        for asked in ["lease", "keelmq"]:
            self.assertEqual(session.display_queue("REST.F", response_parameters=[asked])[0]["lease"], 0)

    def test_the_openapi_file_is_valid_and_each_of_its_operations_has_a_route(self) -> None:
        specification, _ = read_from_filename("docs/reference/openapi.yaml")
        validate(specification)
        values = {"version": "v3", "qmgr": "QM1", "verb": "ack"}
        for path, item in specification["paths"].items():
            url = URL + re.sub(r"{(\w+)}", lambda name: values.get(name[1], "MISSING"), path)
            for method in item.keys() - {"parameters"}:
                answer = requests.request(method, url, auth=LOGIN, headers={"ibm-mq-rest-csrf-token": "x"}, timeout=20)
                self.assertNotEqual(answer.status_code, 405, (method, path))
                self.assertNotIn("no such route", answer.text, (method, path))


if __name__ == "__main__":
    unittest.main()
