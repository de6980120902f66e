//! From a client's operation to the code that carries it out.

use keelmq_protocol::{CorrelId, Depths, Reason, Refusal, Selector};

use super::{Answer, Clients, Services, prepared, subscriptions};
use crate::engine::api::{
    Browse, Call, Chosen, ConnectionId, Consume, Event, OpenTarget, Operation, Reply, Settlement,
};
use crate::engine::dispatch::check_key_order;
use crate::engine::messaging::redrive::Redriving;
use crate::engine::messaging::{browse, redelivery, reports};
use crate::engine::store::{Durable, MessageStatus, Store, WORK_PER_HOLD, Wanted};
use crate::objects::Rights;

/// Adding a message to an index is quicker than other work on it.
const INDEXED_PER_HOLD: usize = 4 * WORK_PER_HOLD;

impl Operation {
    /// Whether its reply or its message's id is made from its number, which therefore cannot be 0.
    pub fn needs_number(&self) -> bool {
        matches!(
            self,
            Self::Put { .. }
                | Self::BeginPut { .. }
                | Self::PutStreamed { is_last: true, .. }
                | Self::Drain { .. }
                | Self::Adopt { .. }
                | Self::Get { .. }
                | Self::Consume(_)
                | Self::Browse(_)
                | Self::Redrive { .. }
        )
    }

    /// The unit of work that a put or an acknowledgement is part of.
    pub fn unit(&self) -> Option<u64> {
        match self {
            Self::Put { put, .. } => put.unit,
            Self::Settle {
                settlement: Settlement::Acknowledge { unit },
                ..
            } => *unit,
            _ => None,
        }
    }

    /// Whether a session remembers that it took effect. A put is remembered too, but has its own check.
    fn takes_effect_once(&self) -> bool {
        match self {
            Self::Settle { settlement, .. } => {
                !matches!(settlement, Settlement::Acknowledge { unit: Some(_) })
            }
            Self::Commit { .. } | Self::Prepare { .. } | Self::Resolve { .. } => true,
            _ => false,
        }
    }

    fn names_message_id(&self) -> bool {
        matches!(
            self,
            Self::Get {
                selector: Selector {
                    message_id: Some(_),
                    ..
                },
                ..
            } | Self::Browse(Browse {
                selector: Selector {
                    message_id: Some(_),
                    ..
                },
                ..
            }) | Self::List {
                message_id: Some(_),
                ..
            } | Self::Redrive {
                chosen: Chosen::ById(_),
                ..
            }
        )
    }

    /// A get may expire or move the messages that it passes, but it checks the room for each of those.
    fn may_write(&self) -> bool {
        !matches!(
            self,
            Self::Ping
                | Self::Get { .. }
                | Self::Consume(_)
                | Self::AddCredit { .. }
                | Self::SetDemand { .. }
                | Self::SetLimit { .. }
                | Self::Drain { .. }
                | Self::AbortStream { .. }
                | Self::NoteTaken(_)
                | Self::Cancel(_)
                | Self::ExtendLease { .. }
                | Self::ForgetBelow { .. }
                | Self::Browse(_)
                | Self::List { .. }
                | Self::Count { .. }
                | Self::Close { .. }
        )
    }
}

fn for_matching(selector: Selector) -> Selector {
    Selector {
        correl_id: selector.correl_id.map(CorrelId::for_matching),
        ..selector
    }
}

fn check_has_no_selector(has_selector: bool) -> Result<(), Refusal> {
    if has_selector {
        let text = "A handle with a selector takes no listing, and no get by id. Put the id in the selector, or open the queue without one.";
        return Err(Refusal::new(Reason::OPTION_NOT_VALID_FOR_TYPE, text));
    }
    Ok(())
}

/// The reply to an operation that changes nothing in the log.
fn done_at_once() -> Answer {
    Ok(Some(Durable::at_once(Reply::Done)))
}

impl Clients {
    /// Checks a call's number. Message ids come from it, so it must never repeat.
    pub fn begin_call(&mut self, call: Call, needs_number: bool) -> Result<(), Refusal> {
        let connection = self.connection(call.connection);
        if let Some(why) = &connection.fenced {
            return Err(why.clone());
        }
        if call.number > connection.last_number {
            connection.last_number = call.number;
        } else if call.number != 0 || needs_number {
            let text = format!(
                "Request number {} must be above the last one, {}.",
                call.number, connection.last_number
            );
            return Err(Refusal::new(Reason::PROTOCOL_ERROR, text));
        }
        Ok(())
    }

    /// False means that the log needs room or an index is being built. The connection then gets [`Event::Resume`].
    pub fn is_ready_for(
        &mut self,
        store: &mut Store,
        id: ConnectionId,
        operation: &Operation,
    ) -> bool {
        if operation.names_message_id() && !self.ask_for_index(store, id) {
            return false;
        }
        let connection = &self.connections[&id];
        let put = match operation {
            Operation::Put { put, .. } | Operation::PutStreamed { put, .. } => Some(put),
            Operation::PutPart(_) => connection.long_put.as_ref().map(|long| &long.put),
            _ if operation.may_write() => None,
            _ => return true,
        };
        store.ask_for_room_or_pause(
            id,
            put.map_or(0, |put| connection.bytes_of_copies(store, put)),
        )
    }

    fn ask_for_index(&mut self, store: &mut Store, connection: ConnectionId) -> bool {
        if self.awaiting_index.is_empty() && !store.messages().has_message_id_index() {
            store.build_message_id_index(INDEXED_PER_HOLD);
        }
        let has_index = store.messages().has_message_id_index();
        if !has_index {
            self.awaiting_index.insert(connection);
        }
        has_index
    }

    pub fn awaits_index(&self) -> bool {
        !self.awaiting_index.is_empty()
    }

    pub fn continue_index(&mut self, store: &mut Store) {
        if !self.awaits_index() {
            return;
        }
        store.build_message_id_index(INDEXED_PER_HOLD);
        if store.messages().has_message_id_index() {
            for connection in self.awaiting_index.clone() {
                self.stop_awaiting_index(store, connection);
            }
        }
    }

    pub(super) fn stop_awaiting_index(&mut self, store: &mut Store, connection: ConnectionId) {
        if self.awaiting_index.remove(&connection) {
            store.send(connection, Durable::at_once(Event::Resume));
        }
    }

    pub fn carry_out(
        &mut self,
        services: &mut Services,
        call: Call,
        operation: Operation,
    ) -> Answer {
        let Call {
            connection: id,
            number,
        } = call;
        if operation.names_message_id() {
            // The index is complete already if the driver has asked `is_ready_for`.
            services.store.build_message_id_index(usize::MAX);
        }
        let (connection, usage) = self.connection_and_usage(id);
        let session_call = connection.session_call(number);
        if operation.takes_effect_once() && session_call.was_done(services.store)? {
            return Ok(Some(services.store.when_synced(Reply::Done)));
        }
        let reply = match operation {
            Operation::Put { put, body } => {
                return connection.put(services, usage, number, put, body);
            }
            Operation::BeginPut { put, length } => {
                return connection.begin_long_put(services, usage, number, put, length);
            }
            Operation::PutPart(part) => {
                connection.continue_long_put(services, usage, part);
                return Ok(None);
            }
            Operation::PutStreamed {
                stream,
                put,
                part,
                is_last,
            } => {
                connection.add_to_stream(services, stream, &put, part);
                if !is_last {
                    return Ok(None);
                }
                return connection.end_stream(services, usage, number, stream, put);
            }
            Operation::AbortStream { stream } => {
                connection.abort_stream(services.store, stream);
                return done_at_once();
            }
            Operation::Barrier => services.store.when_synced(Reply::Done),
            Operation::Settle {
                delivery,
                settlement,
            } => self.settle(services, call, delivery, settlement)?.done(),
            Operation::Open { handle, target } => self.open(services, call, handle, target)?,
            Operation::Close { handle } => self.close(services, id, handle)?.done(),
            Operation::Unsubscribe { name } => {
                subscriptions::unsubscribe(services.store, usage, &connection.peer, &name)?;
                services.store.when_synced(Reply::Done)
            }
            Operation::Commit { unit, operations } => connection
                .units
                .commit(services.store, session_call, unit, operations)?
                .done(),
            Operation::Rollback { unit } => {
                let before = services.store.log_end();
                connection.units.roll_back(services.store, unit);
                services.store.if_logged_since(before, Reply::Done)
            }
            Operation::Prepare {
                unit,
                operations,
                xid,
            } => prepared::prepare(
                services.store,
                &mut connection.units,
                &connection.peer,
                session_call,
                unit,
                operations,
                xid,
            )?
            .done(),
            Operation::Resolve { xid, resolution } => prepared::resolve_for_client(
                services.store,
                &connection.peer,
                session_call,
                &xid,
                resolution,
            )?
            .done(),
            Operation::ListPrepared { after } => {
                prepared::list(services.store, &connection.peer, &after).map(Reply::Prepared)
            }
            Operation::HoldLog => {
                services.access.require_administrator(
                    &mut services.store.env,
                    &connection.peer,
                    "back the broker up",
                )?;
                services.store.hold_log(id)?.map(Reply::LogHeld)
            }
            Operation::ReleaseLog => Durable::at_once(services.store.release_log(id)?).done(),
            Operation::ForgetBelow { number } => {
                if let Some(attachment) = connection.attachment {
                    attachment.forget_below(services.store, number);
                }
                return done_at_once();
            }
            Operation::Ping => return done_at_once(),
            reading => return self.read(services, call, reading),
        };
        Ok(Some(reply))
    }

    /// The operations that get messages, or look at them.
    fn read(&mut self, services: &mut Services, call: Call, operation: Operation) -> Answer {
        let id = call.connection;
        let connection = self.connection(id);
        match operation {
            Operation::Get {
                handle,
                selector,
                wait,
            } => {
                selector
                    .correl_id
                    .as_ref()
                    .map_or(Ok(()), CorrelId::check)?;
                let mut handle = self.read_handle(services, id, handle)?;
                if selector != Selector::default() {
                    check_has_no_selector(handle.wanted != Wanted::ANY)?;
                    handle.wanted = Wanted::Ids(for_matching(selector));
                }
                services
                    .dispatcher
                    .get(services.store, call, handle, wait)?;
                Ok(None)
            }
            Operation::Consume(consume) => self.consume(services, call, consume),
            Operation::AddCredit { consumer, credit } => {
                services.dispatcher.add_credit(
                    services.store,
                    Call {
                        number: consumer,
                        ..call
                    },
                    credit,
                );
                done_at_once()
            }
            Operation::SetDemand { consumer, demand } => {
                services.dispatcher.set_demand(
                    services.store,
                    Call {
                        number: consumer,
                        ..call
                    },
                    demand,
                );
                done_at_once()
            }
            Operation::SetLimit {
                consumer,
                deliveries,
            } => {
                let consumer = Call {
                    number: consumer,
                    ..call
                };
                services
                    .dispatcher
                    .set_limit(services.store, consumer, deliveries);
                done_at_once()
            }
            Operation::Drain { consumer, extent } => {
                let consumer = Call {
                    number: consumer,
                    ..call
                };
                services
                    .dispatcher
                    .drain(services.store, consumer, call.number, extent);
                Ok(None)
            }
            Operation::NoteTaken(deliveries) => {
                for (delivery, ago) in deliveries {
                    services
                        .dispatcher
                        .note_taken(services.store, id, delivery, ago);
                }
                done_at_once()
            }
            Operation::Cancel(cancel) => {
                services.dispatcher.cancel(services.store, id, cancel);
                done_at_once()
            }
            Operation::ExtendLease { delivery, length } => {
                services
                    .dispatcher
                    .extend_lease(services.store, id, delivery, length)?;
                done_at_once()
            }
            Operation::Browse(mut page) => {
                page.selector = for_matching(page.selector);
                let queue = connection.readable_queue(services, page.handle, Rights::BROWSE)?;
                let selector = connection.handle(page.handle)?.selector.clone();
                browse::browse(
                    services.store,
                    call,
                    queue,
                    connection.channel,
                    &page,
                    selector.as_ref(),
                )
                .map(Some)
            }
            Operation::List {
                handle,
                message_id,
                after,
            } => {
                let queue = connection.readable_queue(services, handle, Rights::BROWSE)?;
                check_has_no_selector(connection.handle(handle)?.selector.is_some())?;
                Ok(Some(browse::list(services.store, queue, message_id, after)))
            }
            Operation::Count { handle } => {
                let handle = connection.authorised_handle(
                    services,
                    handle,
                    Rights::INQ | Rights::GET | Rights::BROWSE,
                )?;
                Ok(Some(match handle.route.queue() {
                    Some(queue) => {
                        let wanted = handle.wanted(services.store, queue)?;
                        browse::count(services.store, queue, &wanted)
                    }
                    None => Durable::at_once(Reply::Counted(Depths::default())),
                }))
            }
            Operation::Redrive {
                handle,
                chosen,
                action,
                dry_run,
            } => {
                let queue = connection.readable_queue(services, handle, Rights::GET)?;
                let redriving = Redriving {
                    peer: &connection.peer,
                    queue,
                    action: &action,
                    dry_run,
                };
                let refusals = redriving.run(services.store, services.access, &chosen)?;
                Ok(Some(services.store.when_synced(Reply::Redriven(refusals))))
            }
            other => unreachable!("the facade carries out {other:?}, which needs the triggers"),
        }
    }

    fn open(
        &mut self,
        services: &mut Services,
        call: Call,
        number: u32,
        target: OpenTarget,
    ) -> Result<Durable<Reply>, Refusal> {
        let (connection, usage) = self.connection_and_usage(call.connection);
        let is_subscription = matches!(target, OpenTarget::Subscription(_));
        let opened = connection
            .check_new_handle(services.store, number)
            .and_then(|()| match target {
                OpenTarget::Queue {
                    address,
                    dynamic_name,
                    producer,
                    last_stored,
                } => Ok(connection
                    .open_queue(services, &address, dynamic_name.as_deref(), producer)?
                    .with_last_stored(last_stored)),
                OpenTarget::Topic { topic, last_stored } => Ok(connection
                    .open_topic(services, topic)?
                    .with_last_stored(last_stored)),
                OpenTarget::Invalid(why) => Err(why),
                OpenTarget::Selection { address, selector } => {
                    let mut opened = connection.open_queue(services, &address, None, false)?;
                    opened.handle.selector = selector;
                    Ok(opened)
                }
                OpenTarget::Subscription(wanted) => {
                    subscriptions::subscribe(services, usage, &connection.peer, &wanted)
                }
            });
        let store = &*services.store;
        if let (Err(why), 0) = (&opened, call.number) {
            connection.keep_refusal(store, number, why);
        }
        let reply = connection.add_handle(store, usage, number, opened?);
        // From a subscription's reply on, no publication may be missed, even after a crash.
        Ok(Durable::after(
            if is_subscription {
                store.log_end()
            } else {
                store.catalog().changed_at()
            },
            reply,
        ))
    }

    fn consume(&mut self, services: &mut Services, call: Call, consume: Consume) -> Answer {
        match self.read_handle(services, call.connection, consume.handle) {
            Ok(handle) => services
                .dispatcher
                .consume(services.store, call, handle, consume),
            Err(why) => {
                if let Some(old) = consume.replaces {
                    services
                        .dispatcher
                        .cancel(services.store, call.connection, old);
                }
                return Err(why);
            }
        }
        Ok(None)
    }

    fn settle(
        &mut self,
        services: &mut Services,
        call: Call,
        delivery: u64,
        settlement: Settlement,
    ) -> Result<Durable<()>, Refusal> {
        let Services {
            store, dispatcher, ..
        } = services;
        let connection = self.connection(call.connection);
        let (reader, is_early) = dispatcher.origin_of(call.connection, delivery).unzip();
        let mut slot = dispatcher.end_delivery(store, call.connection, delivery, &settlement);
        if let (Settlement::Acknowledge { unit }, &Ok(held)) = (&settlement, &slot)
            && is_early == Some(true)
            && let Err(why) = check_key_order(
                store,
                held,
                unit.and_then(|unit| connection.units.id_of(unit)),
            )
        {
            store.set_status(held, MessageStatus::Ready);
            slot = Err(why);
        }
        if let Settlement::Acknowledge { unit: Some(unit) } = settlement {
            let taken = slot.and_then(|slot| {
                connection.units.take_message(store, unit, slot)?;
                dispatcher.note_got_in_unit(store, reader.expect("the delivery was held"), slot);
                Ok(())
            });
            // Inside a unit of work only the commit's reply promises durability, so this one need not wait.
            return taken
                .map(Durable::at_once)
                .inspect_err(|why| connection.units.note_refusal(store, unit, why));
        }
        let slot = slot?;
        Ok(connection
            .session_call(call.number)
            .take_effect(store, |store| match settlement {
                Settlement::Acknowledge { .. } => reports::remove_delivered(store, slot),
                Settlement::Release => store.set_status(slot, MessageStatus::Ready),
                Settlement::Decline => redelivery::decline(store, slot),
                Settlement::BackOut { error } => {
                    redelivery::back_out(store, slot, error.as_deref())
                }
                Settlement::Retry { delay, error } => {
                    redelivery::retry(store, slot, delay, error.as_deref())
                }
                Settlement::Reject { error } => redelivery::reject(store, slot, &error),
            }))
    }
}
