//! Every operation by every road, first without its right and then with it.

use keelmq_client::Reason;

use crate::amqp::Amqp;
use crate::pairs::*;
use crate::support::*;

const OBJECTS: &str = "DEF QL(Q)\nDEF QL(OPEN)\nDEF QL(DEAD)\nDEF QA(A) TARGET(Q)\nDEF QM(M)\nDEF QL(FAR) USAGE(XMITQ)\nDEF QR(R) RNAME(Q) RQMNAME(FAR)
    DEF TOPIC(T) TOPICSTR('t')\nDEF QA(TA) TARGTYPE(TOPIC) TARGET(T)\nDEF CHL(C) CHLTYPE(RCVR)\nALTER QMGR DEADQ(DEAD)
    SET AUTHREC OBJTYPE(QMGR) GROUP('shop') AUTHADD(CONNECT)
    SET AUTHREC PROFILE('**') OBJTYPE(QUEUE) GROUP('shop') AUTHADD(INQ)
    SET AUTHREC PROFILE(OPEN) OBJTYPE(QUEUE) GROUP('shop') AUTHADD(ALLMQI)
    SET AUTHREC PROFILE(DEAD) OBJTYPE(QUEUE) GROUP('shop') AUTHADD(ALLMQI)
    SET AUTHREC PROFILE(TA) OBJTYPE(QUEUE) GROUP('shop') AUTHADD(PUT)";

#[tokio::test]
async fn each_refusal_logs_the_command_that_lets_it_through() {
    let broker = broker(OBJECTS).await;
    add_user(&broker, "ann", "shop");
    let password = broker.data().join("password");
    std::fs::write(&password, PASSWORD).unwrap();
    put_all(&open_as_admin(&broker, "Q").await, ["x"; 9]).await;
    take(&open_as_admin(&broker, "Q").await)
        .await
        .reject("poison")
        .await
        .unwrap();
    let admin = admin(&broker).await;
    for (operation, profile, right) in [
        ("put Q", "Q", "PUT"),
        ("put Q --transaction", "Q", "PUT"),
        ("put A", "A", "PUT"),
        ("put R", "R", "PUT"),
        ("put Q@FAR", "FAR", "PUT"),
        ("put M", "M", "PUT"),
        ("put TA", "T", "PUB"),
        ("put OPEN --reply-to Q --report arrival", "Q", "PUT"),
        ("get Q", "Q", "GET"),
        ("get A", "A", "GET"),
        ("work Q --count 1 -- true", "Q", "GET"),
        ("browse Q", "Q", "BROWSE"),
        ("publish t/x", "T", "PUB"),
        ("subscribe t/# --all", "T", "SUB"),
        ("subscribe t/x --durable d --all", "T", "SUB"),
        ("replay DEAD --to Q", "Q", "PUT"),
        ("amqp send Q", "Q", "PUT"),
        ("amqp send A", "A", "PUT"),
        ("amqp send R", "R", "PUT"),
        ("amqp send queue://FAR/Q", "FAR", "PUT"),
        ("amqp send topic://t/x", "T", "PUB"),
        ("amqp relay Q", "Q", "PUT"),
        ("amqp relay topic://t/x", "T", "PUB"),
        ("amqp temporary Q", "SYSTEM.JMS.TEMPQ.MODEL", "PUT"),
        ("amqp receive Q", "Q", "GET"),
        ("amqp browse Q", "Q", "BROWSE"),
        ("amqp receive topic://t/#", "T", "SUB"),
        ("amqp durable topic://t/x", "T", "SUB"),
        ("get Q --selector TRUE", "Q", "GET"),
        ("browse Q --selector TRUE", "Q", "BROWSE"),
        ("mqsc -e DISPLAY\tQL(Q)", "Q", "DSP"),
        ("mqsc -e DEFINE\tQL(NEW)", "NEW", "CRT"),
        ("mqsc -e ALTER\tQL(NEW)\tMAXDEPTH(1)", "NEW", "CHG"),
        ("mqsc -e CLEAR\tQL(NEW)", "NEW", "CLR"),
        ("mqsc -e DELETE\tQL(NEW)", "NEW", "DLT"),
        ("mqsc -e STOP\tCHL(C)", "C", "CTRL"),
        ("mqsc -e RESET\tCHL(C)", "C", "CTRLX"),
        (
            "mqsc -e SET\tAUTHREC\tOBJTYPE(QMGR)\tGROUP(x)\tAUTHADD(ALL)",
            "",
            "",
        ),
        (
            "mqsc -e SET\tCHLAUTH(C)\tTYPE(BLOCKUSER)\tUSERLIST(x)",
            "",
            "",
        ),
        ("mqsc -e DEFINE\tPROCESS(P)\tAPPLICID(x)", "", ""),
        ("user remove ann", "", ""),
        ("dump", "", ""),
        ("backup /nonexistent/copy", "", ""),
    ] {
        let login = [
            "--server",
            broker.address(),
            "--user",
            "ann",
            "--password-file",
            password.to_str().unwrap(),
        ];
        let attempt = async || {
            if let Some(operation) = operation.strip_prefix("amqp ") {
                let amqp = Amqp::connect(&broker, ("ann", PASSWORD).into())
                    .await
                    .unwrap();
                let err = amqp.attempt(operation).await.err().unwrap_or_default();
                return Run {
                    status: (!err.is_empty()).into(),
                    out: String::new(),
                    err,
                };
            }
            keelmq(
                &broker,
                &login
                    .into_iter()
                    .chain(operation.split(' '))
                    .collect::<Vec<_>>(),
                "x",
            )
        };
        let Run { status, out, err } = attempt().await;
        assert!(
            status != 0 && (out.contains("2035") || err.contains("2035")),
            "{operation}: {out}{err}"
        );
        let line = audit_line(&broker, &(out + &err)).await;
        if let Some((_, remedy)) = line.split_once("Grant it with: ") {
            assert!(
                remedy.contains(&format!("PROFILE({profile})")) && remedy.contains(right),
                "{operation}: {line}"
            );
            assert_eq!(command(&admin, remedy).await["ok"], true, "{remedy}");
            assert_eq!(attempt().await.status, 0, "{operation} after {remedy}");
            command(&admin, &remedy.replace("AUTHADD", "AUTHRMV")).await;
        } else {
            assert!(
                right.is_empty() && line.contains("dministrator"),
                "{operation}: {line}"
            );
        }
    }
}

#[tokio::test]
async fn what_a_receivers_user_may_not_put_is_a_dead_letter() {
    let on_b = "DEF QL(DEAD)\nALTER QMGR DEADQ(DEAD)\nALTER CHL(C) CHLTYPE(RCVR) MCAUSER('partner')\nSET AUTHREC PROFILE(Q) OBJTYPE(QUEUE) PRINCIPAL('partner') AUTHADD(PUT)\nDEF QL(OTHER)";
    let pair = Pair::running("", on_b).await;
    pair.put("OTHER@QMB", &["barred"]).await;
    pair.put("Q", &["allowed"]).await;
    until_figure(&pair.b, "Q", "curdepth", 1).await;
    let dead = take(&open_as_admin(&pair.b, "DEAD").await).await;
    assert_eq!(
        dead.dead_letter().unwrap().cause.reason,
        Reason::NOT_AUTHORIZED
    );
}
