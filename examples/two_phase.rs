//! Moves each message of ORDERS into a PostgreSQL table exactly once. `docs/guides/two-phase-commit.md` explains it.
//!
//! ```sh
//! cargo run --example two_phase -- localhost 'host=/run/postgresql user=me' [--step]
//! ```
//!
//! It needs no log of its own. The database is committed first, so a row is the record of the decision.
//! Run one at a time: recovery takes every prepared unit with its prefix for a dead coordinator's.

use anyhow::Context;
use keelmq_client::Options;
use tokio_postgres::NoTls;

const PREFIX: &str = "orders-to-db.";

struct Coordinator {
    broker: keelmq_client::Client,
    database: tokio_postgres::Client,
    /// Wait for Enter after each step, so that you can kill a party there.
    is_stepping: bool,
}

impl Coordinator {
    fn reached(&self, step: &str) -> std::io::Result<()> {
        println!("{step}");
        if self.is_stepping {
            std::io::stdin().read_line(&mut String::new()).map(drop)
        } else {
            Ok(())
        }
    }

    /// These commands take no parameters, so the id is quoted here.
    async fn run_with_xid(&self, command: &str, xid: &str) -> anyhow::Result<()> {
        Ok(self
            .database
            .batch_execute(&format!("{command} '{}'", xid.replace('\'', "''")))
            .await?)
    }

    async fn recover(&self) -> anyhow::Result<()> {
        let in_broker = self.broker.recover().await?;
        let query = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, $1)";
        for row in self.database.query(query, &[&PREFIX]).await? {
            let xid: String = row.get(0);
            self.run_with_xid(
                if in_broker.contains(&xid) {
                    "COMMIT PREPARED"
                } else {
                    "ROLLBACK PREPARED"
                },
                &xid,
            )
            .await?;
        }
        for xid in in_broker.iter().filter(|xid| xid.starts_with(PREFIX)) {
            match self
                .database
                .query_opt("SELECT 1 FROM orders WHERE xid = $1", &[xid])
                .await?
            {
                Some(_) => self.broker.commit_prepared(xid).await?,
                None => self.broker.rollback_prepared(xid).await?,
            }
        }
        Ok(())
    }

    async fn drain(&self) -> anyhow::Result<()> {
        let orders = self.broker.queue("ORDERS").await?;
        loop {
            let mut unit = self.broker.begin();
            let Some(order) = unit.get(orders.get()).await? else {
                return Ok(());
            };
            let xid = format!("{PREFIX}{:032x}", fastrand::u128(..));
            self.database.batch_execute("BEGIN").await?;
            self.database
                .execute(
                    "INSERT INTO orders VALUES ($1, $2)",
                    &[&xid, &&order.body()[..]],
                )
                .await?;
            self.reached("worked")?;
            self.run_with_xid("PREPARE TRANSACTION", &xid).await?;
            self.reached("database prepared")?;
            unit.prepare(&xid).await?;
            self.reached("broker prepared")?;
            self.run_with_xid("COMMIT PREPARED", &xid).await?;
            self.reached("database committed")?;
            self.broker.commit_prepared(&xid).await?;
            self.reached("broker committed")?;
        }
    }
}

/// After any error it just ends. The next run's recovery settles what was in doubt.
#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (server, database) = arguments
        .next()
        .zip(arguments.next())
        .context("give the broker's address, and PostgreSQL's connection string")?;
    let (database, connection) = tokio_postgres::connect(&database, NoTls).await?;
    tokio::spawn(connection);
    database
        .batch_execute("CREATE TABLE IF NOT EXISTS orders (xid text PRIMARY KEY, body bytea)")
        .await?;
    let broker = Options::new().no_reconnect().connect(server).await?;
    let coordinator = Coordinator {
        broker,
        database,
        is_stepping: arguments.any(|argument| argument == "--step"),
    };
    coordinator.recover().await?;
    coordinator.drain().await
}
