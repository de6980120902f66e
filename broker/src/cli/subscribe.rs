//! `keelmq subscribe` and `keelmq unsubscribe`.

use std::process::ExitCode;
use std::time::Duration;

use super::common::print_notice;
use super::get::{self, TakeArgs};
use super::locate::Target;

#[derive(clap::Args)]
#[command(
    after_help = "With no --count, --all or --wait it prints publications until it is interrupted."
)]
pub struct Args {
    /// A topic string. A level + stands for one level, and # for any number
    #[arg(required_unless_present = "durable")]
    filter: Option<String>,
    /// Keep the subscription under this name, or resume it
    #[arg(long, value_name = "NAME")]
    durable: Option<String>,
    /// Go without the publications that were retained before
    #[arg(long)]
    new_only: bool,
    #[command(flatten)]
    take: TakeArgs,
}

#[derive(clap::Args)]
pub struct UnsubscribeArgs {
    /// The durable subscription
    name: String,
}

pub async fn run(
    Args {
        filter,
        durable,
        new_only,
        mut take,
    }: Args,
    target: &Target,
) -> anyhow::Result<ExitCode> {
    let client = target.connect("subscribe").await?;
    let mut subscribe = client.subscribe(filter.unwrap_or_default());
    if let Some(name) = durable {
        subscribe = subscribe.durable(name);
    }
    if new_only {
        subscribe = subscribe.new_only();
    }
    if let Some(selector) = &take.selector.selector {
        subscribe = subscribe.selector(selector);
    }
    let queue = subscribe.await?;
    print_notice("Subscribed.");
    if !take.all {
        take.wait.get_or_insert(Duration::MAX);
    }
    get::take_and_close(&queue, &take, u64::MAX).await
}

pub async fn unsubscribe(args: UnsubscribeArgs, target: &Target) -> anyhow::Result<ExitCode> {
    let client = target.connect("unsubscribe").await?;
    client.unsubscribe(&args.name).await?;
    _ = client.close().await;
    Ok(ExitCode::SUCCESS)
}
