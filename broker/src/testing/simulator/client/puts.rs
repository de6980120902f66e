//! The puts and publications that a simulated client makes.

use super::*;

impl Client {
    pub(super) fn put(
        &mut self,
        random: &mut fastrand::Rng,
        model: &mut Model,
    ) -> Vec<Piece<Request>> {
        let (number, destination, in_unit) = (
            self.last_number,
            random.usize(self.side..2),
            random.u8(..3) == 0,
        );
        let length = [100, 100, 3000, 30_000, 60_000, 150_000][random.usize(..6)];
        let key = (random.u8(..3) == 0).then(|| random.u8(..3));
        let (puts, body, target) = if key.is_none() && random.u8(..5) == 0 {
            let (copies, body) = model.publish(self.side, length, in_unit);
            // A queue that streams also makes two messages of one put.
            let target = if random.u8(..3) == 0 {
                PutTarget::Address("STREAMED".into())
            } else {
                PutTarget::Handle {
                    handle: TOPIC,
                    after: None,
                }
            };
            (copies.to_vec(), body, target)
        } else {
            let (message, body) = model.put(self.side, destination, length, in_unit, key);
            (
                vec![message],
                body,
                PutTarget::Address(
                    format!(
                        "{}@{}",
                        QUEUES[usize::from(key.is_some())],
                        ["A", "B"][destination]
                    )
                    .into(),
                ),
            )
        };
        let unit = if in_unit {
            let (unit, work) = self.unit.get_or_insert_with(|| (number, Work::default()));
            work.puts.extend(&puts);
            work.operations += 1;
            Some(*unit)
        } else {
            None
        };
        let mut descriptor = Descriptor {
            key: key.map(|key| key.to_string()),
            ..Default::default()
        };
        // So some messages have an extension block, which must arrive too.
        if let Some(key) = &descriptor.key {
            descriptor.extension.set_subject(key);
        }
        // The id never repeats. It makes the put a step of two records.
        let options = PutOptions {
            dedup_id: random.bool().then(|| puts[0].to_string()),
            delay_ms: key.map(|_| random.u64(..200)),
            ..Default::default()
        };
        let frame = Request::Put {
            target,
            unit,
            options,
            descriptor: descriptor.into(),
        };
        let pieces = pieces_of(number, frame, body);
        if in_unit {
            pieces
        } else {
            self.await_answer(
                Work {
                    puts,
                    ..Work::default()
                },
                pieces,
            )
        }
    }

    /// A put whose order is not checked.
    pub(super) fn put_other(
        &mut self,
        random: &mut fastrand::Rng,
        model: &mut Model,
    ) -> Vec<Piece<Request>> {
        let (side, length) = (self.side, [100, 100, 3000, 70_000][random.usize(..4)]);
        let mut options = PutOptions::default();
        let mut descriptor = Descriptor::default();
        let mut address = "MIXED".to_owned();
        let (message, body) = match random.u8(..12) {
            0 | 1 => return self.put_deduplicated(random, model),
            2 if random.u8(..3) == 0 => return self.publish_widely(random),
            2 | 3 => {
                let destination = random.usize(side..2);
                options.persistence = Persistence::NonPersistent;
                address = format!("MIXED@{}", ["A", "B"][destination]);
                let run = (destination == side).then_some(model.runs[side]);
                model.put_unordered(destination, length, Promise::NonPersistent(run))
            }
            4 | 5 => {
                let expiry = Duration::from_millis(random.u64(1..3000));
                options.expiry_ms = Some(expiry.as_millis() as u64);
                descriptor.reply_to = Some("REPORTS".into());
                descriptor.reports = Reports {
                    delivery: true,
                    expiry: true,
                    ..Reports::default()
                };
                let (message, body) =
                    model.put_unordered(side, length, Promise::Expires(model.time + expiry));
                model.expect_report(
                    message,
                    MessageId::new(self.ticket.session, self.last_number),
                );
                (message, body)
            }
            6 if self.profile == Profile::DeadLetters && side == 0 => {
                address = "NOWHERE@B".to_owned();
                model.put_unordered(1, length, Promise::Kept)
            }
            _ if self.profile.has_backlog() => {
                address = "OLD".to_owned();
                model.put_unordered(
                    side,
                    [100, 65_000, 200_000][random.usize(..3)],
                    Promise::Kept,
                )
            }
            _ => return Vec::new(),
        };
        let target = PutTarget::Address(address.into());
        let frame = Request::Put {
            target,
            unit: None,
            options,
            descriptor: descriptor.into(),
        };
        self.await_answer(
            Work {
                puts: vec![message],
                ..Work::default()
            },
            pieces_of(self.last_number, frame, body),
        )
    }

    /// Puts a new message or an old one again. At once, a unit of work may put it again and commit.
    pub(super) fn put_deduplicated(
        &mut self,
        random: &mut fastrand::Rng,
        model: &mut Model,
    ) -> Vec<Piece<Request>> {
        if self.deduplicated.is_empty() || random.u8(..3) > 0 {
            self.deduplicated
                .push(model.put_unordered(self.side, 100, Promise::Deduplicated).0);
        }
        let message = self.deduplicated[self.deduplicated.len().saturating_sub(random.usize(1..3))];
        // An import's progress keeps a message from being stored twice, as a deduplication id does.
        if message.is_multiple_of(3) {
            let progress = Progress {
                file: (message as u128).to_le_bytes(),
                number: 1,
                hash: [0; 16],
            };
            let frame = Request::Import {
                target: PutTarget::Address("MIXED".into()),
                options: PutOptions::default(),
                import: Box::new(Import {
                    stamp: None,
                    progress: Some(progress),
                }),
                descriptor: Default::default(),
            };
            let work = Work {
                puts: vec![message],
                ..Work::default()
            };
            return self.await_answer(
                work,
                pieces_of(self.last_number, frame, model.body(message)),
            );
        }
        let put = |number, unit| {
            let options = PutOptions {
                dedup_id: Some(message.to_string()),
                ..PutOptions::default()
            };
            let target = PutTarget::Address("MIXED".into());
            pieces_of(
                number,
                Request::Put {
                    target,
                    unit,
                    options,
                    descriptor: Default::default(),
                },
                model.body(message),
            )
        };
        let work = || Work {
            puts: vec![message],
            ..Work::default()
        };
        let mut pieces = self.await_answer(work(), put(self.last_number, None));
        if random.bool() {
            let unit = self.last_number + 1;
            pieces.extend(put(unit, Some(unit)));
            self.last_number += 2;
            self.commit_of_duplicate = Some(self.last_number);
            let commit = pieces_of(
                self.last_number,
                Request::Commit {
                    unit,
                    operations: 1,
                },
                Vec::new(),
            );
            pieces.extend(self.await_answer(work(), commit));
        }
        pieces
    }

    /// The copies' records can be far longer than the body, and than a segment. They expire unread.
    pub(super) fn publish_widely(&mut self, random: &mut fastrand::Rng) -> Vec<Piece<Request>> {
        let padding = "p".repeat([10, 10, 4000, 30_000][random.usize(..4)]);
        let descriptor = Descriptor {
            properties: [("p".to_owned(), padding)].into(),
            ..Descriptor::default()
        };
        let frame = Request::Put {
            target: PutTarget::Handle {
                handle: WIDE_TOPIC,
                after: None,
            },
            unit: None,
            options: PutOptions {
                expiry_ms: Some(random.u64(1..2000)),
                ..PutOptions::default()
            },
            descriptor: descriptor.into(),
        };
        self.await_answer(
            Work::default(),
            pieces_of(self.last_number, frame, b"x".to_vec()),
        )
    }
}
