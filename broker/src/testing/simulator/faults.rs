//! What goes wrong in a run: the disks, the clock, the connections and the power.

use super::client::Client;
use super::node::{SEGMENT, assert_injected};
use super::odd::OddClient;
use super::{Applications, World};
use crate::compactor::Host;
use crate::engine::DisconnectReason;

const HOUR: u64 = 3_600_000_000;

impl World {
    pub fn fault(&mut self, side: usize) {
        let disk = self.nodes[side].disk.clone();
        match self.random.u8(..13) {
            0 => self.nodes[side].has_failed = true,
            1 | 2 => disk.die_after(Some(self.random.u64(..30))),
            3 => disk.fail_next_sync(),
            4 => disk.set_capacity(Some(disk.used() + self.random.usize(..SEGMENT as usize))),
            5 => disk.set_capacity(self.profile.capacity()),
            6 => self.step_clock(),
            7 | 8 => self.lose_client(side),
            9 if !self.profile.has_backlog() => self.take_snapshot(side),
            _ => self.break_link(),
        }
    }

    /// Both brokers have a moment to log the step. One that crashes first cannot tell it from time that has passed.
    fn step_clock(&mut self) {
        self.reached.clock_steps += 1;
        // A broker that has just started must have seen the time before the step.
        for side in 0..2 {
            self.with_engine(side, |_| {});
        }
        self.now.wall = self.now.wall - 2 * HOUR + self.random.u64(..4 * HOUR);
        for side in 0..2 {
            let has_room = self.with_engine(side, |engine| engine.ask_for_room(0));
            self.model.are_deadlines_exact &= self.nodes[side].wait_for_sync() && has_room;
            self.with_engine(side, |_| {});
        }
    }

    /// The disk has room at that moment, and the broker notices before it fills.
    fn take_snapshot(&mut self, side: usize) {
        self.reached.snapshots += 1;
        self.has_snapshot[side] = true;
        let node = &mut self.nodes[side];
        node.disk.set_capacity(None);
        node.disk.take_snapshot();
        let mut compactor = node.compactor.take().expect("no step of it runs");
        if let Err(error) = compactor.review_files(node) {
            assert_injected(&error);
            node.has_failed = true;
        }
        node.compactor = Some(compactor);
    }

    fn lose_client(&mut self, side: usize) {
        self.with_engine(side, |_| {});
        if let Some(amqp) = self
            .amqp
            .as_ref()
            .filter(|_| side == 0 && self.random.bool())
        {
            self.disconnect(0, amqp.peer.connection, DisconnectReason::ClientLeft);
            return self.reconnect_amqp_client();
        }
        let (old, can_resume) = match &self.applications[side] {
            Applications::Modelled(client, _) => (client.connection, true),
            Applications::Odd(client) => (client.connection, false),
        };
        // Either the broker notices first, or the new connection fences the old.
        if !can_resume || self.random.bool() {
            self.disconnect(side, old, DisconnectReason::ClientLeft);
            let comes_back = self.random.u8(..4) > 0;
            self.reconnect(side, comes_back);
        } else {
            self.reconnect(side, true);
            self.disconnect(side, old, DisconnectReason::ClientLeft);
        }
    }

    /// The server lets a client connect only once the log has room for its session, or cannot get any.
    fn make_room(&mut self, side: usize) {
        let node = &mut self.nodes[side];
        let Some(mut compactor) = node.compactor.take() else {
            return;
        };
        let mut has_more = true;
        while has_more && !node.has_failed && !node.engine.ask_for_room(0) {
            has_more = compactor.step(node).unwrap_or_else(|error| {
                assert_injected(&error);
                node.has_failed = true;
                false
            });
        }
        node.compactor = Some(compactor);
    }

    /// A client that does not come back has died, and a new one takes its place.
    fn reconnect(&mut self, side: usize, comes_back: bool) {
        self.make_room(side);
        let engine = &mut self.nodes[side].engine;
        match &mut self.applications[side] {
            Applications::Odd(client) => *client = OddClient::connect(engine, &mut self.random),
            Applications::Modelled(client, _) if comes_back => {
                self.reached.resumed_with_work += u64::from(client.has_work());
                client.resume(engine, &mut self.random);
            }
            Applications::Modelled(client, _) => {
                let successor = Client::connect(side, self.profile, engine, &mut self.random);
                client.die(successor, &mut self.model);
            }
        }
    }

    fn reconnect_amqp_client(&mut self) {
        if let Some(amqp) = &mut self.amqp {
            amqp.reconnect(&mut self.nodes[0].engine, &mut self.random);
        }
    }

    pub fn cut_power_if_invited(&mut self, side: usize) {
        if let Applications::Modelled(client, _) = &mut self.applications[side]
            && std::mem::take(&mut client.invites_power_cut)
            && self.is_stormy
            && self.random.u8(..4) == 0
        {
            self.restart(side, true);
        }
    }

    pub fn restart(&mut self, side: usize, client_dies: bool) {
        self.reached.restarts += 1;
        self.reached.cut_recoveries +=
            self.nodes[side].crash_and_recover(&mut self.random, self.is_stormy);
        self.model.note_restart(side);
        self.network.lose_node(side);
        self.unsent.retain(|(other, _), _| *other != side);
        if let Applications::Modelled(_, slow) = &mut self.applications[side] {
            *slow = None;
        }
        if side == 0 {
            self.reconnect_amqp_client();
        }
        let comes_back = !client_dies && self.random.u8(..4) > 0;
        self.reconnect(side, comes_back);
    }

    /// Both brokers are down for two days, which ends every delay and no deduplication id of the model's.
    pub fn end_faults(&mut self) {
        self.is_stormy = false;
        self.now.wall += 48 * HOUR;
        self.model.are_deadlines_exact = false;
        for side in 0..2 {
            self.restart(side, false);
        }
    }
}
