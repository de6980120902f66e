//! Runs the commands of the manual's worked examples, as they are written there.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use keelmq_harness::BrokerProcess;
use tempfile::TempDir;

use crate::pairs::*;
use crate::support::*;

/// Somebody who follows a page, in a folder that stands for `/opt/shop`.
struct Reader {
    folder: TempDir,
    background: Vec<Running>,
}

impl Reader {
    fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            background: Vec::new(),
        }
    }

    fn write_program(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }

    /// Returns all that was printed. A block without a language is MQSC.
    async fn follow(&mut self, page: &str, broker: &BrokerProcess) -> String {
        let page = page.replace("/opt/shop", self.folder.path().to_str().unwrap());
        let path = format!(
            "{}:{}",
            Path::new(BINARY).parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        let mut printed = String::new();
        for (language, block) in page
            .split("```")
            .skip(1)
            .step_by(2)
            .filter_map(|block| block.split_once('\n'))
        {
            let mut shell = Command::new("sh");
            shell
                .env("PATH", &path)
                .env("KEELMQ_SERVER", broker.socket())
                .current_dir(self.folder.path())
                .arg("-ec");
            match language {
                "" => printed += &broker.mqsc(block).await.unwrap(),
                // The examples and the sale have tests of their own.
                "sh" if block.starts_with("cargo run") => {}
                "sh" if block.starts_with("#!") => self.write_program("bulk-worker", block),
                "sh" if block.starts_with("keelmq work")
                    || block.starts_with("keelmq trigger-monitor") =>
                {
                    self.background
                        .push(Running::spawn(shell.arg(format!("exec {block}"))));
                }
                "sh" => {
                    let ran = run(shell.arg(block), "");
                    assert_eq!(ran.status, 0, "{block}{ran:?}");
                    printed += &ran.out;
                }
                _ => {}
            }
        }
        printed
    }

    async fn until_handled(&self, count: usize) {
        let handled =
            || std::fs::read_to_string(self.folder.path().join("handled")).unwrap_or_default();
        eventually("all are handled", async || {
            handled() == "order".repeat(count)
        })
        .await;
    }
}

/// The section of a page whose heading begins with this text.
fn section<'a>(page: &'a str, heading: &str) -> &'a str {
    page.split("\n## ")
        .find(|section| section.starts_with(heading))
        .unwrap()
}

#[tokio::test]
async fn the_flash_sale() {
    let printed = Reader::new()
        .follow(
            include_str!("../../docs/guides/flash-sale.md"),
            &broker("").await,
        )
        .await;
    assert!(
        printed
            .lines()
            .any(|line| line.starts_with("ORDERS.REQUEST") && line.contains("500,000")),
        "{printed}"
    );
}

#[tokio::test]
async fn two_applications_and_one_dead_letter_queue() {
    let qm1 = named(
        "QM1",
        "DEF CHL(TO.QM1) CHLTYPE(RCVR)\nDEF CHL(SHOP.TO.QM1) CHLTYPE(RCVR)\nDEF TOPIC(SALES.RESULTS) TOPICSTR('sales')",
    )
    .await;
    let mut reader = Reader::new();
    let (before, after) = section(
        include_str!("../../docs/guides/dead-letters.md"),
        "Example: two applications",
    )
    .split_once("### When")
    .unwrap();
    reader.follow(before, &qm1).await;
    let mut senders = Vec::new();
    for (name, channel) in [("SHOP", "SHOP.TO.QM1"), ("LEDGER", "TO.QM1")] {
        senders.push(
            named(
                name,
                &format!(
                    "{}START CHL({channel})",
                    sender(channel, "QM1", qm1.address())
                ),
            )
            .await,
        );
        open(senders.last().unwrap(), "INVOICES@QM1")
            .await
            .put(name)
            .await
            .unwrap();
    }
    until_figure(&qm1, "QM1.DEAD.LETTER.QUEUE", "curdepth", 1).await;
    eventually("the ledger's channel halts", async || {
        keelmq(&qm1, &["status"], "")
            .out
            .contains("Channel TO.QM1 is")
    })
    .await;
    assert!(
        reader
            .follow(after, &qm1)
            .await
            .contains("was meant for INVOICES")
    );
    until_figure(&qm1, "INVOICES", "curdepth", 2).await;
}

#[tokio::test]
async fn the_payment_provider_in_a_brownout() {
    let (broker, mut reader) = (broker("").await, Reader::new());
    // In a brownout, the first call for each order hangs. An order that was taken for poison is never charged.
    let charge = r#"#!/bin/sh
        [ "$KEELMQ_BACKOUT_COUNT" = 0 ] || exit 65
        [ "$KEELMQ_RETRY_COUNT" = 0 ] && exec sleep 1000
        cat >> handled"#;
    reader.write_program("charge", charge);
    reader
        .follow(
            include_str!("../../docs/guides/payment-provider.md"),
            &broker,
        )
        .await;
    put_all(&open(&broker, "PAYMENTS").await, ["order"; 10]).await;
    reader.until_handled(10).await;
}

#[tokio::test]
async fn workers_on_demand() {
    let (broker, mut reader) = (broker("").await, Reader::new());
    reader.write_program("handle-order", "#!/bin/sh\ncat >> handled");
    assert!(
        reader
            .follow(include_str!("../../docs/guides/triggers.md"), &broker)
            .await
            .contains("TRIGSTAT(")
    );
    put_all(&open(&broker, "ORDERS.BULK").await, ["order"; 10]).await;
    reader.until_handled(10).await;
}

#[tokio::test]
async fn finding_the_cause_of_latency() {
    let page = section(
        include_str!("../../docs/guides/monitoring.md"),
        "Find the cause of latency",
    );
    let printed = Reader::new().follow(page, &broker("").await).await;
    for part in [
        "Broker processing",
        "Log sync",
        "Wait on the queue",
        "Consumer's own time",
        "QTIME95(",
        "IPPROCS(0)",
    ] {
        assert!(printed.contains(part), "{part} is not in {printed}");
    }
}
