//! `keelmq import`: its rights, running it again, and the files of IBM's dmpmqmsg.

use std::process::Command;

use serde_json::json;

use crate::support::*;

fn lines(numbers: std::ops::Range<u32>) -> String {
    numbers
        .map(|number| format!("{{\"body\":\"{}\"}}\n", number / 2))
        .collect()
}

#[tokio::test]
async fn an_import_goes_on_where_it_stopped_even_after_its_messages_were_consumed() {
    let mut broker = broker("DEF QL(Q) MAXDEPTH(30)").await;
    output(&broker, &["import", "Q"], lines(0..9));
    assert_fails(
        keelmq(&broker, &["import", "Q"], lines(0..50)),
        &["Imported 21 messages", "line 31", "Q_FULL"],
    );
    let mut got = output(&broker, &["get", "Q", "--all"], "");
    broker.kill_and_restart().unwrap();
    output(
        &broker,
        &["import", "Q"],
        lines(0..50).replace('\n', "\r\n\r\n"),
    );
    assert!(
        keelmq(&broker, &["import", "Q"], lines(0..50))
            .err
            .contains("Imported 0 of 50")
    );
    got += &output(&broker, &["get", "Q", "--all"], "");
    assert!(
        got.lines()
            .eq((0..50).map(|number| (number / 2).to_string())),
        "{got}"
    );

    // A file that only begins alike must not pass for one that was imported.
    for other in [lines(0..3), lines(0..3) + &lines(100..160)] {
        assert_fails(
            keelmq(&broker, &["import", "Q"], other),
            &["9025", "--name"],
        );
    }
    assert_eq!(figure(&broker, "Q", "curdepth").await, 0);
    output(&broker, &["import", "Q", "--name", "again"], lines(0..3));
    assert_eq!(figure(&broker, "Q", "curdepth").await, 3);
}

#[tokio::test]
async fn keeping_an_identity_needs_setall_and_gives_no_authority() {
    let broker = broker("DEF QL(Q)").await;
    add_user(&broker, "app", "apps");
    let password = write_file(&broker, "password", PASSWORD);
    let import = |extra: &[&str]| {
        let mut command = Command::new(BINARY);
        command.args([
            "import",
            "Q",
            "--server",
            broker.address(),
            "--user",
            "app",
            "--password-file",
            &password,
        ]);
        run(command.args(extra), r#"{"body":"x","user":"mqm"}"#)
    };
    assert_fails(import(&[]), &["2035", "SETALL"]);
    assert_eq!(import(&["--new-identity", "--name", "new"]).status, 0);
    let grants = "SET AUTHREC OBJTYPE(QMGR) GROUP('apps') AUTHADD(CONNECT)\nSET AUTHREC PROFILE(Q) OBJTYPE(QUEUE) GROUP('apps') AUTHADD(PUT,SETALL)";
    broker.mqsc(grants).await.unwrap();
    assert_eq!(import(&[]).status, 0);
    let users: Vec<_> = exported(&broker, "Q")
        .iter()
        .map(|message| message["user"].clone())
        .collect();
    assert_eq!(users, ["app", "mqm"]);

    let command = r#"{"body":"DELETE QLOCAL(Q) PURGE","user":"mqm","reply_to":"Q"}"#;
    for extra in ["--name=kept", "--new-identity"] {
        let arguments = ["import", "SYSTEM.ADMIN.COMMAND.QUEUE", extra];
        assert_fails(keelmq(&broker, &arguments, command), &["takes only puts"]);
    }
}

#[tokio::test]
async fn an_import_neither_skips_nor_misreads_nor_loses_in_silence() {
    let broker = broker("DEF QL(Q)\nDEF QL(CAPPED) CAPEXPRY(10)").await;
    let import = |file: &str| keelmq(&broker, &["import", "Q"], file);
    assert_fails(import("A MSI 01\nX 5041"), &["line 2 has no line ending"]);
    assert_fails(
        import("* A comment\rA MSI 01\rX 41\r"),
        &["carriage return"],
    );
    for _ in 0..2 {
        broker.mqsc("DELETE QL(Q) PURGE\nDEF QL(Q)").await.unwrap();
        assert_eq!(
            import("A MSI 01\nA PRI 9\n\nA MSI 02\nX 41\n\nA MSI 03\n\n").status,
            0
        );
        let summary =
            |message: &serde_json::Value| format!("{} {}", message["body"], message["priority"]);
        let found: Vec<_> = exported(&broker, "Q").iter().map(summary).collect();
        assert_eq!(found, [r#""" 9"#, r#""A" 0"#, r#""" 0"#]);
    }
    output(&broker, &["put", "Q", "--delay", "1h"], "later");
    assert_fails(keelmq(&broker, &["copy", "Q", "CAPPED"], ""), &["2013"]);
}

fn padded(text: &str, length: usize) -> Vec<u8> {
    format!("{text:length$}").into_bytes()
}

/// A dead letter whose JMS properties follow its dead-letter header, as hexadecimal lines.
fn dead_jms_message(number: fn(i32) -> [u8; 4]) -> String {
    let numbers = |numbers: &[i32]| {
        numbers
            .iter()
            .copied()
            .flat_map(number)
            .collect::<Vec<u8>>()
    };
    let folders = [
        "<mcd><Msd>jms_text</Msd><Type>order</Type></mcd>",
        "<jms><Dst>queue:///PAY</Dst><Cid>order-7</Cid></jms>",
        "<usr><region>a &amp; b</region><amount dt='i4'>120</amount><rush dt=\"boolean\">1</rush><none xsi:nil='true'/></usr>",
    ];
    let folder = |xml: &&str| {
        [
            numbers(&[xml.len().next_multiple_of(4) as i32]),
            padded(xml, xml.len().next_multiple_of(4)),
        ]
        .concat()
    };
    let folders: Vec<u8> = folders.iter().flat_map(folder).collect();
    let data = [
        padded("DLH", 4),
        numbers(&[1, 2053]),
        padded("PAY", 48),
        padded("QM1", 48),
        numbers(&[546, 1208]),
        padded("MQHRF2", 8),
        numbers(&[6]),
        padded("amqrmppa", 28),
        padded("2025042203010599", 16),
        padded("RFH", 4),
        numbers(&[2, 36 + folders.len() as i32, 546, -2]),
        padded("MQSTR", 8),
        numbers(&[0, 1208]),
        folders,
        "café".into(),
    ];
    data.concat()
        .chunks(25)
        .map(|row| format!("X {}\n", hex::encode_upper(row)))
        .collect()
}

#[tokio::test]
async fn a_file_from_dmpmqmsg_brings_its_descriptors_properties_and_dead_letters() {
    let broker = broker("DEF QL(Q)\nDEF QL(PAY)").await;
    let id = "414d5120".repeat(6);
    let file = format!(
        "* DMPMQMSG Version:9.2.4.0\n* Queue = Q\n\nA VER 2\nA RPT 0\nA MST 1\nA EXP -1\nA CCS 819\nA FMT MQSTR   \nA PRI 4\nA PER 1\n\
         A MSI {id}\nA COI {zeroes}\nA BOC 2\nA RTQ REPLIES   \nA RTM QM1  \nA USR alice  \nA PAN shop  \nA PTD 20250422\nA PTT 03010812\n\
         S \"say ~\"hi~\" ~~\"\nX 2021 < !>\nT raw\n\nN\nX\n\nA FMT MQDEAD\n{}\nA FMT MQDEAD\n{}",
        dead_jms_message(i32::to_le_bytes),
        dead_jms_message(i32::to_be_bytes),
        zeroes = "0".repeat(48),
    );
    output(
        &broker,
        &["import", "Q", &write_file(&broker, "q.txt", &file)],
        "",
    );
    let messages = exported(&broker, "Q");
    let first = json!({
        "msg_id": id, "body": "say \"hi\" ~ !raw\n", "priority": 4, "persistent": true, "backout_count": 2, "retry_count": 0,
        "put_time": "2025-04-22T03:01:08.12Z", "properties": {"JMSXAppID": "shop", "JMS_IBM_MsgType": 1}, "reply_to": "REPLIES@QM1",
        "content_type": "text/plain; charset=iso-8859-1", "user": "alice",
    });
    assert_eq!((&messages[0], &messages[1]["body"]), (&first, &json!("")));
    for message in &messages[2..] {
        assert_eq!(
            message["properties"],
            json!({"amount": 120, "none": null, "region": "a & b", "rush": true})
        );
        assert_eq!(
            [&message["body"], &message["subject"], &message["correl_id"]],
            ["café", "order", "order-7"]
        );
        assert_eq!(message["dead_letter"]["time"], "2025-04-22T03:01:05.99Z");
    }
    output(&broker, &["replay", "Q", "--reason", "Q_FULL"], "");
    assert_eq!(figure(&broker, "PAY", "curdepth").await, 2);
}

#[tokio::test]
async fn a_malformed_file_is_refused_with_its_line_and_nothing_of_it_is_stored() {
    let broker = broker("DEF QL(Q)").await;
    for (file, says) in [
        ("N\nX 41\nN\nX 414", "odd number"),
        ("N\nX 41\nN\nX 41ZZ", "other than hexadecimal"),
        ("N\nX 41\n\nA ABC 1", "'ABC' is not a field"),
        ("N\nX 41\n\nA PRI 1", "cut short"),
        ("N\nX 41\nN\nS \"open", "never closed"),
        (
            "N\nX 41\n\nA FMT MQDEAD\nX 444C4820",
            "MQDLH header is cut short",
        ),
        (
            "{\"body\":\"a\"}\n\n\n{\"body\":\"b\",\"priority\":10}",
            "priority",
        ),
        ("\n\n\n[{\"body\":\"a\"}]", "one object a line"),
    ] {
        assert_fails(
            keelmq(
                &broker,
                &[
                    "import",
                    "Q",
                    &write_file(&broker, "bad", format!("{file}\n")),
                ],
                "",
            ),
            &["line 4", says],
        );
    }
    assert_eq!(figure(&broker, "Q", "curdepth").await, 0);
}
