//! Three members of a keelmq group, with default settings, and clients that follow the leader.

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use keelmq_client::Queue;
use keelmq_harness::GroupProcess;

use super::keelmq::KeelmqReceiver;
use super::server::cpu_time;
use super::{Keelmq, KeelmqSender, QUEUE, Receiver, Sender, System};

pub struct KeelmqGroup {
    pub group: GroupProcess,
}

impl KeelmqGroup {
    pub async fn start(binary: &Path, scratch: &Path) -> anyhow::Result<Self> {
        let group = GroupProcess::start(binary, scratch, &["--http", "127.0.0.1:0"]).await?;
        group
            .mqsc(&format!("DEFINE QLOCAL({QUEUE}) MAXDEPTH(999999999)"))
            .await?;
        Ok(Self { group })
    }

    async fn queue(&self) -> anyhow::Result<Queue> {
        Ok(self.group.connect().await?.queue(QUEUE).await?)
    }
}

#[async_trait(?Send)]
impl System for KeelmqGroup {
    fn name(&self) -> &'static str {
        Keelmq::NAME
    }

    fn pid(&self) -> u32 {
        self.group.members[0].pid()
    }

    fn cpu_time(&self) -> anyhow::Result<Duration> {
        self.group
            .members
            .iter()
            .map(|member| cpu_time(member.pid()))
            .sum()
    }

    fn kill(&mut self) -> anyhow::Result<()> {
        self.group
            .members
            .iter_mut()
            .try_for_each(|member| member.kill())
    }

    async fn start_again(&mut self) -> anyhow::Result<()> {
        self.group
            .members
            .iter_mut()
            .try_for_each(|member| member.start_again())?;
        self.group.leader().await.map(drop)
    }

    async fn sender(&self) -> anyhow::Result<Box<dyn Sender>> {
        Ok(Box::new(KeelmqSender::new(&self.queue().await?).await?))
    }

    async fn receiver(&self) -> anyhow::Result<Box<dyn Receiver>> {
        Ok(Box::new(KeelmqReceiver::new(&self.queue().await?).await?))
    }
}
