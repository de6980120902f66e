//! Sends many messages in order, without waiting for each.

use std::collections::VecDeque;

use anyhow::Context;
use keelmq_client::{Client, Message, MessageId, Producer, Receipt};

/// The most puts that wait for their answers. The client also limits their bytes.
const WINDOW: usize = 1024;

/// Nothing is stored after a message that was refused.
pub struct Pipeline {
    producer: Producer,
    /// The puts that wait for their answers, each with the words by which an error names it.
    unanswered: VecDeque<(String, Receipt)>,
    pub stored: u64,
    /// How far an earlier import had come, if it made the broker skip a message.
    pub last_mark: Option<MessageId>,
}

impl Pipeline {
    pub async fn open(client: &Client, queue: &str) -> anyhow::Result<Self> {
        Ok(Self {
            producer: client.queue(queue).await?.producer().await?,
            unanswered: VecDeque::new(),
            stored: 0,
            last_mark: None,
        })
    }

    pub async fn send(&mut self, what: String, message: Message) -> anyhow::Result<()> {
        self.wait_until(WINDOW - 1).await?;
        let receipt = self
            .producer
            .send(message)
            .await
            .with_context(|| what.clone())?;
        self.unanswered.push_back((what, receipt));
        Ok(())
    }

    /// Waits for all answers. A refusal among them came before whatever ended the sending, and so is reported first.
    pub async fn finish(&mut self, sending: anyhow::Result<()>) -> anyhow::Result<()> {
        self.wait_until(0).await.and(sending)
    }

    async fn wait_until(&mut self, left: usize) -> anyhow::Result<()> {
        while self.unanswered.len() > left
            && let Some((what, receipt)) = self.unanswered.pop_front()
        {
            let sent = receipt.id();
            match receipt.await {
                Ok(id) if id == sent => self.stored += 1,
                Ok(mark) => self.last_mark = Some(mark),
                Err(error) => {
                    self.unanswered.clear();
                    return Err(error).context(what);
                }
            }
        }
        Ok(())
    }
}
