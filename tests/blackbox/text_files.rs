//! Text files as Windows saves them.

use std::process::Command;

use crate::support::*;

/// As PowerShell's `>` writes it.
fn utf16(text: &str) -> Vec<u8> {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[tokio::test]
async fn every_reader_follows_the_byte_order_mark_and_a_body_stays_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, content: &[u8]| {
        let path = folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path.to_str().unwrap().to_owned()
    };
    file("start.mqsc", &utf16("DEFINE QLOCAL(Q) DESCR('café')\n"));
    let broker = start_with(&[
        "--config",
        &file("qm.toml", &utf16("mqsc = ['start.mqsc']\n")),
    ])
    .unwrap();
    assert!(output(&broker, &["mqsc"], utf16("DISPLAY QLOCAL(Q) DESCR\n")).contains("DESCR(café)"));
    add_user(&broker, "app", "apps");
    let login = [
        "--server",
        broker.address(),
        "--user",
        "app",
        "--password-file",
        &file("password", &utf16(PASSWORD)),
    ];
    output(&broker, &[&["put", "Q"], &login[..]].concat(), utf16("é\n"));
    output(
        &broker,
        &["put", "Q", "--json"],
        utf16("{\"body\":\"é\"}\n"),
    );
    output(&broker, &["import", "Q"], utf16("* QLOAD\nN\nX C3A9\n"));
    output(&broker, &["put", "Q"], b"\xe9 latin\n");
    output(&broker, &["put", "Q", "--file", "-"], utf16("é"));
    let stored = browse_all(&open(&broker, "Q").await).await;
    let expected: [&[u8]; 5] = [
        "é".as_bytes(),
        "é".as_bytes(),
        "é".as_bytes(),
        b"\xe9 latin",
        &utf16("é"),
    ];
    assert!(
        stored
            .iter()
            .map(|message| &message.body()[..])
            .eq(expected),
        "{stored:?}"
    );
    output(
        &broker,
        &[
            "dlq-handler",
            "--check",
            "--rules",
            &file("rules", &utf16("ACTION(RETRY)\n")),
        ],
        "",
    );

    output(&broker, &["mqsc"], b"* caf\xe9\nDISPLAY QMGR\n");
    start_with(&[
        "--config",
        &file("comment.toml", b"standby = false # caf\xe9\n"),
    ])
    .unwrap();
    let error = start_with(&["--config", &file("value.toml", b"\nname = 'caf\xe9'\n")])
        .err()
        .unwrap();
    assert!(error.to_string().contains("line 2"), "{error}");
    let key = file("key.pem", b"");
    std::fs::remove_file(&key).unwrap();
    assert_eq!(
        run(Command::new(BINARY).args(["group", "key", &key]), "").status,
        0
    );
    let pem = file("utf16.pem", &utf16(&std::fs::read_to_string(&key).unwrap()));
    keelmq_client::Tls::from_files(Some(pem.as_ref()), None).unwrap();
}

#[tokio::test]
async fn json_in_another_layout_and_a_password_that_ends_in_a_space_are_explained() {
    let broker = broker("DEF QL(Q)").await;
    for input in ["[{\"body\":\"a\"}]", "{\n  \"body\": \"a\"\n}"] {
        assert_fails(
            keelmq(&broker, &["put", "Q", "--json"], input),
            &["line 1", "one object a line"],
        );
    }
    let file = write_file(&broker, "password", "secret \r\n");
    assert!(
        keelmq(
            &broker,
            &["user", "add", "app", "--new-password-file", &file],
            ""
        )
        .err
        .contains("ends in a space")
    );
}
