//! Prints each result as it comes, and holds keelmq to its targets.

use keelmq_harness::SaleReport;

use crate::Workload;
use crate::depth::Depth;
use crate::disk::DiskRates;
use crate::system::Backlog;
use crate::topics::Topics;

const MAX_BACKLOG_MIB: f64 = 64.0;
const MAX_DEPTH_MIB: f64 = 256.0;
/// Messages a second, if each batch of 50 waited 20 ms for its confirmation.
const STOP_AND_WAIT: f64 = 2500.0;

/// The rates of one run: on a new folder, then on a warm one.
pub struct Comparison {
    pub keelmq: [f64; 2],
    pub redis: [f64; 2],
}

pub struct Report {
    missed: Vec<String>,
}

/// The lowest, the median and the highest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [values[0], values[values.len() / 2], values[values.len() - 1]]
}

impl Report {
    pub fn new(disk: DiskRates) -> Self {
        println!(
            "Disk, write and fdatasync: {:.0}/s appending 4 KiB, {:.0}/s overwriting 4 KiB, {:.0} MiB/s overwriting 1 MiB",
            disk.append_4k, disk.overwrite_4k, disk.overwrite_1m
        );
        Self { missed: Vec::new() }
    }

    pub fn rates(&mut self, workload: Workload, runs: &[Comparison]) {
        let target = if workload == Workload::W3 { 2.0 } else { 1.0 };
        for (index, folder) in ["new", "warm"].into_iter().enumerate() {
            let [low, keelmq, high] = spread(runs.iter().map(|run| run.keelmq[index]));
            let [redis_low, redis, redis_high] = spread(runs.iter().map(|run| run.redis[index]));
            let ratio = keelmq / redis;
            println!(
                "{workload:?} {folder:4}  keelmq {keelmq:7.0}/s ({low:.0} to {high:.0})  Redis {redis:6.0}/s ({redis_low:.0} to {redis_high:.0})  {ratio:.2}x"
            );
            if ratio < target {
                self.missed.push(format!(
                    "{workload:?} on a {folder} folder is {ratio:.2}x Redis, and the target is {target}x"
                ));
            }
        }
    }

    /// Each run has the rates of one broker, of two that are near, and of two that are far apart.
    pub fn channel(&mut self, runs: &[[[f64; 2]; 3]]) {
        for (index, folder) in ["new", "warm"].into_iter().enumerate() {
            let [[_, alone, _], [low, near, high], [far_low, far, far_high]] =
                [0, 1, 2].map(|setup| spread(runs.iter().map(|run| run[setup][index])));
            println!(
                "W7 {folder:4}  {near:.0}/s ({low:.0} to {high:.0}), {:.2} of W3's {alone:.0}/s; with 20 ms {far:.0}/s ({far_low:.0} to {far_high:.0}), {:.1}x stop-and-wait",
                near / alone,
                far / STOP_AND_WAIT
            );
            if near < alone / 3.0 || far < 10.0 * STOP_AND_WAIT {
                self.missed.push(format!(
                    "W7 on a {folder} folder must reach a third of W3, and 10x stop-and-wait with the delay"
                ));
            }
        }
    }

    pub fn backlog(&mut self, keelmq: Backlog, redis: Backlog) {
        for (name, Backlog { filled, restarted, first_get }) in [("keelmq", keelmq), ("Redis", redis)] {
            let peak = filled.peak.max(restarted.peak);
            println!(
                "W5 {name:6}  {:.0} MiB filled, {:.0} restarted, {peak:.0} at the peak; first get {first_get:.2?} after the start",
                filled.now, restarted.now
            );
        }
        let peak = keelmq.filled.peak.max(keelmq.restarted.peak);
        if peak > MAX_BACKLOG_MIB {
            self.missed.push(format!("W5 takes {peak:.0} MiB, and the target is {MAX_BACKLOG_MIB}"));
        }
    }

    pub fn depth(&mut self, depth: &Depth) {
        for (name, shallow, deep) in ["put", "get", "get by id"]
            .into_iter()
            .zip(depth.shallow)
            .zip(depth.deep)
            .map(|((name, shallow), deep)| (name, shallow, deep))
        {
            let ratio = deep.as_secs_f64() / shallow.as_secs_f64();
            println!("Depth: {name} {shallow:.0?} on a shallow queue, {deep:.0?} on a deep one, {ratio:.2}x");
            if ratio > 2.0 {
                self.missed.push(format!("a {name} on a deep queue costs {ratio:.2}x, and the target is 2x"));
            }
        }
        let [half, whole] = depth.restarts;
        println!(
            "       peak {:.0} MiB; restart {half:.2?} at half the depth, {whole:.2?} at all of it; {:.2?} with a 100 MB message",
            depth.peak_mib, depth.restart_with_largest
        );
        println!(
            "       a put and a get on each of 10,000 queues, by 5,000 connections: {:.2?}, peak {:.0} MiB",
            depth.crowd, depth.crowd_mib
        );
        if depth.peak_mib > MAX_DEPTH_MIB {
            self.missed.push(format!(
                "the deep queue takes {:.0} MiB, and the target is {MAX_DEPTH_MIB}",
                depth.peak_mib
            ));
        }
        // Twice the depth in twice the time, with room for noise and for caches that no longer fit.
        if whole > 3 * half {
            self.missed.push("the time of a restart grows faster than the depth".to_owned());
        }
    }

    pub fn topics(&mut self, &Topics { bytes: [one, hundred], times: [alone, among] }: &Topics) {
        let (growth, slowing) = (hundred / one, among.as_secs_f64() / alone.as_secs_f64());
        println!(
            "Topics: a publication of 40 KiB logs {one:.0} bytes for 1 subscriber and {hundred:.0} for 100, {growth:.2}x"
        );
        println!(
            "        20,000 publications take {alone:.0?}, and {among:.0?} beside 100,000 other subscriptions, {slowing:.2}x"
        );
        if growth >= 2.0 {
            self.missed.push(format!("100 subscribers take {growth:.2}x the bytes, and the target is 2x"));
        }
        if slowing >= 1.2 {
            self.missed.push(format!(
                "other subscriptions slow a publication {slowing:.2}x, and the target is 1.2x"
            ));
        }
    }

    pub fn sale(&mut self, sale: &SaleReport) {
        let rate = |count: usize, time: std::time::Duration| count as f64 / time.as_secs_f64();
        println!(
            "Sale: {} offered at {:.0}/s, {} accepted, {} refused with 2053, {} in doubt at the kill; put p50 {:.1?}, p99 {:.1?}",
            sale.offered,
            rate(sale.offered, sale.sale),
            sale.accepted,
            sale.refused,
            sale.in_doubt,
            sale.put_p50,
            sale.put_p99
        );
        println!(
            "      {} consumed at {:.0}/s; restart in {:.2?}; {} drained at {:.0}/s; peak {:.0} MiB; none lost, doubled or changed",
            sale.consumed_during_sale,
            rate(sale.consumed_during_sale, sale.sale),
            sale.restart,
            sale.drained,
            rate(sale.drained, sale.drain),
            sale.peak_mib
        );
        // A broker that falls behind shows it as a growing wait, since the orders come on time regardless.
        if sale.put_p99.as_secs() >= 1 {
            self.missed.push(format!("the sale's puts fell {:.1?} behind", sale.put_p99));
        }
    }

    /// Returns whether every target was met.
    pub fn finish(self) -> bool {
        self.missed.iter().for_each(|miss| println!("Missed: {miss}."));
        self.missed.is_empty()
    }
}
