//! What a simulated client concludes from each answer and delivery.

use super::*;

impl Client {
    pub fn hear(&mut self, bytes: Bytes, model: &mut Model, reached: &mut Reached) {
        let decoded =
            Decoder::<Response>::new(u32::MAX, usize::MAX).decode(&mut BytesMut::from(bytes));
        let Ok(Some(Piece::Whole {
            number,
            frame,
            body,
        })) = decoded
        else {
            panic!("an answer is not one frame: {decoded:?}")
        };
        // An offer to a cancelled consumer can arrive after a later delivery.
        if let Response::Offer { delivery, .. } | Response::Delivery { delivery, .. } = &frame {
            self.last_delivery = self.last_delivery.max(*delivery);
        }
        let frame = match frame {
            Response::Pulling { .. } | Response::Pace { .. } => return,
            Response::Offer {
                delivery,
                lease_ms,
                expires_in_us,
                paced,
                stamp,
                descriptor,
                ..
            } => {
                assert_ne!(expires_in_us, Some(0), "an expired message is offered");
                // A full disk can cut the error short, and a restart then ends the suspicion.
                let is_whole = |error: &str| {
                    error.ends_with(|last: char| last == '.' || last.is_ascii_digit())
                };
                let is_suspect = stamp.last_error.as_ref().is_some_and(|error| {
                    error.contains("consumer") && is_whole(error) && !error.ends_with("counted.")
                });
                assert!(
                    paced || !is_suspect,
                    "a suspect is offered to a buffer: {:?}",
                    stamp.last_error
                );
                // The broker takes back an offer to a consumer that was cancelled, or one in place of a lapsed offer.
                if self.pulling != Some((number, 0)) {
                    return;
                }
                self.pulling = Some((number, delivery));
                reached.offers += 1;
                reached.suspects += u64::from(is_suspect);
                Response::Delivery {
                    delivery,
                    lease_ms,
                    stamp,
                    descriptor,
                }
            }
            other => other,
        };
        let got = self.getting.take_if(|(get, _)| *get == number);
        match (frame, self.unanswered.remove(&number).map(|(work, _)| work)) {
            (Response::Delivery { delivery, .. }, _)
                if got.is_some_and(|(_, handle)| handle == INITQ) =>
            {
                reached.triggers += 1;
                self.triggers.push(delivery);
            }
            (
                Response::Delivery {
                    delivery,
                    stamp,
                    descriptor,
                    ..
                },
                _,
            ) if got.is_some_and(|(_, handle)| handle == REPORTS) => {
                let Some(CorrelId::Id(about)) = descriptor.correl_id else {
                    panic!("a report names no message")
                };
                model.reported(about, stamp.feedback.expect("it is a report"), stamp.id);
                reached.reports += 1;
                self.triggers.push(delivery);
            }
            (
                Response::Delivery {
                    delivery,
                    stamp,
                    descriptor,
                    ..
                },
                _,
            ) => {
                assert_eq!(descriptor.extension.subject(), descriptor.key.as_deref());
                reached.non_persistent += u64::from(!stamp.persistent);
                reached.dead_letters += u64::from(
                    stamp
                        .dead_letter
                        .is_some_and(|letter| letter.by.contains("CHANNEL")),
                );
                let (_, handle) = got.expect("only a get has deliveries");
                reached.copies += u64::from(handle == SECOND_COPIES);
                let message = model.delivered(self.side, &body, handle == SECOND_COPIES);
                let in_unit = self.unit.iter().flat_map(|(_, work)| &work.gets);
                assert!(
                    model.is_keyed(message)
                        || self
                            .held
                            .iter()
                            .map(|(_, held, _)| held)
                            .chain(in_unit)
                            .all(|other| *other != message),
                    "message {message} is doubled"
                );
                reached.crossed += u64::from(self.side == 1);
                reached.backed_out += u64::from(handle == 2);
                self.held.push((delivery, message, handle));
            }
            (
                Response::Done {},
                Some(Work {
                    phase: Some(Phase::Prepare(xid, work)),
                    ..
                }),
            ) => {
                reached.prepared += 1;
                self.prepared.push((xid, *work));
            }
            (
                Response::Refused { refusal },
                Some(Work {
                    phase: Some(Phase::Sweep(_)),
                    ..
                }),
            ) => {
                assert_eq!(refusal.reason, Reason::UNKNOWN_XID)
            }
            (Response::Done {}, Some(work)) => {
                self.invites_power_cut |= self.commit_of_duplicate == Some(number);
                model.took_effect(&work.puts, &work.gets)
            }
            (Response::Duplicate { .. }, work) => {
                let puts = work.map(|work| work.puts).unwrap_or_default();
                assert!(
                    puts.iter().all(|put| self.deduplicated.contains(put)),
                    "an id was used up by a put that did not take effect"
                );
                reached.duplicates += 1;
                model.took_effect(&puts, &[]);
            }
            // Only a non-persistent put can have no known outcome.
            (Response::Refused { refusal }, Some(work))
                if refusal.reason == Reason::CALL_INTERRUPTED =>
            {
                assert!(
                    work.puts.iter().all(|put| model.is_non_persistent(*put))
                        && work.gets.is_empty(),
                    "{refusal}"
                );
            }
            (Response::Refused { refusal }, work) => {
                let expected = [
                    Reason::Q_FULL,
                    Reason::Q_SPACE_NOT_AVAILABLE,
                    Reason::BACKED_OUT,
                    Reason::LEASE_LOST,
                    Reason::PUBLICATION_FAILURE,
                    Reason::NO_MSG_AVAILABLE,
                    Reason::OBJECT_IN_USE,
                ];
                assert!(expected.contains(&refusal.reason), "{refusal}");
                reached.lapsed += u64::from(refusal.text.contains("lease"));
                reached.full_disk_refusals +=
                    u64::from(refusal.reason == Reason::Q_SPACE_NOT_AVAILABLE);
                work.into_iter()
                    .for_each(|work| model.was_refused(&work.puts, &work.gets));
            }
            _ => {}
        }
    }
}
