//! The workloads in which systems take turns, and keelmq's target in each.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;

use crate::loads::{self, BANDWIDTH, CPU, LARGE, Load, P99, PEAK, RATE, RESTART, SMALL};
use crate::report::Bound::{AtLeast, AtMost};
use crate::report::{Bound, Report};
use crate::systems::{Keelmq, KeelmqGroup, OverAmqp, Peer, System};
use crate::traffic::Traffic;
use crate::{Setup, limits};

/// Enough to wrap every system's log several times.
const WARM_UP_BYTES: usize = 200 << 20;
pub const BARE: &str = "a bare server";
const FAR: Duration = Duration::from_millis(20);
/// Messages a second, if each batch of 50 waited so long for its confirmation.
const STOP_AND_WAIT: f64 = 2500.0;

/// Running systems. keelmq is the first.
pub struct Contest<'a> {
    setup: &'a Setup,
    systems: Vec<Box<dyn System>>,
}

impl<'a> Contest<'a> {
    async fn among(setup: &'a Setup, mut systems: Vec<Box<dyn System>>) -> anyhow::Result<Self> {
        systems.insert(0, Box::new(setup.keelmq().await?));
        Self::warmed_up(setup, systems).await
    }

    async fn warmed_up(setup: &'a Setup, systems: Vec<Box<dyn System>>) -> anyhow::Result<Self> {
        for system in &systems {
            warm_up(setup, &**system).await?;
        }
        Ok(Self { setup, systems })
    }

    pub async fn with_peers(setup: &'a Setup) -> anyhow::Result<Self> {
        let mut peers = Vec::new();
        for peer in &setup.peers {
            peers.push(peer.start(&setup.scratch).await?);
        }
        if let Some(binary) = &setup.baseline {
            peers.push(Box::new(
                Keelmq::start_baseline(binary, &setup.scratch).await?,
            ));
        }
        Self::among(setup, peers).await
    }

    /// Each round starts with another system, and ends with `measure_limits`.
    async fn rounds(
        &self,
        report: &mut Report,
        load: Load,
        measure_limits: impl Fn(&mut Report, &Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        for round in 0..self.setup.rounds {
            for system in self
                .systems
                .iter()
                .cycle()
                .skip(round)
                .take(self.systems.len())
            {
                report.add(
                    system.name(),
                    load.run(&**system, self.setup.length)
                        .await
                        .context(system.name())?,
                );
                settle(&**system, &self.setup.scratch).await?;
            }
            measure_limits(report, &self.setup.scratch)?;
        }
        if let Some(baseline) = report.find(Keelmq::BASELINE, RATE) {
            let ratio = report.median(Keelmq::NAME, RATE) / baseline;
            report.hold("ratio to the baseline", ratio, AtLeast(1.0));
        }
        Ok(())
    }

    pub async fn race(
        &self,
        report: &mut Report,
        load: Load,
        times_the_best: f64,
    ) -> anyhow::Result<()> {
        self.rounds(report, load, |_, _| Ok(())).await?;
        hold_against_best(report, self.others(), RATE, AtLeast(times_the_best));
        Ok(())
    }

    pub async fn lone_puts(&self, report: &mut Report) -> anyhow::Result<()> {
        self.rounds(report, Load::Puts { connections: 1 }, |report, scratch| {
            report.add(
                BARE,
                [(RATE, limits::bare_server(scratch, self.setup.length)?)],
            );
            Ok(())
        })
        .await?;
        hold_against(report, BARE, RATE, AtLeast(0.9));
        hold_against(report, "beanstalkd", CPU, AtMost(1.3));
        Ok(())
    }

    pub async fn many_producers(&self, report: &mut Report) -> anyhow::Result<()> {
        self.race(report, Load::Puts { connections: 64 }, 1.5)
            .await?;
        hold_against(report, "Redis", CPU, AtMost(1.0));
        Ok(())
    }

    /// W8 is the same load on a queue with a backout threshold, and takes its turns with the others.
    pub async fn small_bodies(&mut self, report: &mut Report) -> anyhow::Result<()> {
        let guarded = self.setup.keelmq().await?.with_backout_queue().await?;
        warm_up(self.setup, &guarded).await?;
        self.systems.push(Box::new(guarded));
        let raced = self.race(report, Load::Through { size: SMALL }, 7.0).await;
        self.systems.pop();
        raced?;
        let share = report.median(Keelmq::GUARDED, RATE) / report.median(Keelmq::NAME, RATE);
        report.hold("W8, as a share of W3", share, AtLeast(0.9));
        Ok(())
    }

    pub async fn large_bodies(&self, report: &mut Report) -> anyhow::Result<()> {
        self.rounds(report, Load::Through { size: LARGE }, |report, scratch| {
            report.add(
                "synced overwrites",
                [(BANDWIDTH, limits::overwrite_bandwidth(scratch)?)],
            );
            Ok(())
        })
        .await?;
        let bandwidth = report.median(Keelmq::NAME, RATE) * LARGE as f64 / f64::from(1 << 20);
        let share = bandwidth / report.median("synced overwrites", BANDWIDTH);
        // No broker can be faster than the disk, so coming near it meets the target too.
        if share >= 0.9 {
            report.hold("share of the disk's synced overwrites", share, AtLeast(0.9));
        } else {
            hold_against_best(report, self.others(), RATE, AtLeast(3.0));
        }
        Ok(())
    }

    /// A p99 varies much, so it has to be the lowest in each of three runs.
    pub async fn latency(&self, report: &mut Report) -> anyhow::Result<()> {
        for run in 1..=3 {
            report.begin_part(format!("Latency {run}"));
            self.rounds(
                report,
                Load::Paced {
                    size: LARGE,
                    per_second: 800,
                },
                |_, _| Ok(()),
            )
            .await?;
            hold_against_best(report, self.others(), P99, AtMost(1.0));
        }
        Ok(())
    }

    fn others(&self) -> impl Iterator<Item = &'static str> {
        self.systems[1..]
            .iter()
            .map(|system| system.name())
            .filter(|name| ![Keelmq::BASELINE, Keelmq::GUARDED].contains(name))
    }
}

pub async fn warm_up(setup: &Setup, system: &dyn System) -> anyhow::Result<()> {
    if !setup.warm_up {
        return Ok(());
    }
    let traffic = Traffic::of_count(LARGE, WARM_UP_BYTES / LARGE);
    loads::through(system, traffic)
        .await
        .context(system.name())?;
    settle(system, &setup.scratch).await
}

/// Lets a system's background work end, so that the next does not pay for it.
async fn settle(system: &dyn System, scratch: &Path) -> anyhow::Result<()> {
    for _ in 0..30 {
        let before = system.cpu_time()?;
        tokio::time::sleep(Duration::from_millis(100)).await;
        if system.cpu_time()? == before {
            break;
        }
    }
    Ok(rustix::fs::syncfs(std::fs::File::open(scratch)?)?)
}

/// A subject that did not take part counts as a miss.
fn hold_against(report: &mut Report, subject: &str, unit: &str, bound: Bound) {
    let theirs = report.find(subject, unit).unwrap_or(f64::NAN);
    let ratio = report.median(Keelmq::NAME, unit) / theirs;
    report.hold(format!("ratio to {subject}, in {unit}"), ratio, bound);
}

fn hold_against_best(
    report: &mut Report,
    others: impl Iterator<Item = &'static str>,
    unit: &str,
    bound: Bound,
) {
    let ours = report.median(Keelmq::NAME, unit);
    let ratios = others.filter_map(|name| Some((name, ours / report.find(name, unit)?)));
    let closest = ratios.min_by(|(_, one), (_, other)| {
        if let AtLeast(_) = bound {
            one.total_cmp(other)
        } else {
            other.total_cmp(one)
        }
    });
    match closest {
        Some((name, ratio)) => report.hold(format!("ratio to {name}, the best peer"), ratio, bound),
        None => report.hold("ratio to a peer, of which none took part", f64::NAN, bound),
    }
}

/// Each system starts on a new folder, alone. Draining a peer would take minutes, and a loss could only flatter it.
pub async fn backlog(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    report.add(
        Keelmq::NAME,
        loads::backlog(&mut setup.keelmq().await?, setup.rounds, true).await?,
    );
    let mut others = Vec::new();
    for peer in &setup.peers {
        let mut system = peer.start(&setup.scratch).await?;
        let restarts = if *peer == Peer::Rabbitmq {
            1
        } else {
            setup.rounds
        };
        report.add(
            system.name(),
            loads::backlog(&mut *system, restarts, false)
                .await
                .context(system.name())?,
        );
        others.push(system.name());
    }
    hold_against_best(report, others.into_iter(), RESTART, AtMost(0.5));
    report.hold(PEAK, report.median(Keelmq::NAME, PEAK), AtMost(36.0));
    Ok(())
}

pub async fn amqp(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    let mut systems: Vec<Box<dyn System>> = vec![Box::new(setup.keelmq().await?)];
    if setup.peers.contains(&Peer::Rabbitmq) {
        systems.push(Peer::Rabbitmq.start(&setup.scratch).await?);
    }
    let systems = systems.into_iter().filter_map(OverAmqp::of).collect();
    let contest = Contest::warmed_up(setup, systems).await?;
    contest
        .race(report, Load::Through { size: SMALL }, 3.0)
        .await
}

pub async fn tls(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    let contest = Contest::among(
        setup,
        vec![Box::new(setup.keelmq().await?.with_tls().await?)],
    )
    .await?;
    contest
        .rounds(report, Load::Through { size: SMALL }, |_, _| Ok(()))
        .await?;
    report.hold(
        "share of W3",
        report.median("TLS", RATE) / report.median(Keelmq::NAME, RATE),
        AtLeast(0.7),
    );
    Ok(())
}

pub async fn channel(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    let mut pairs: Vec<Box<dyn System>> = Vec::new();
    for round_trip in [None, Some(FAR)] {
        pairs.push(Box::new(
            setup
                .keelmq()
                .await?
                .behind_channel(&setup.binary, &setup.scratch, round_trip)
                .await?,
        ));
    }
    Contest::among(setup, pairs)
        .await?
        .rounds(report, Load::Through { size: SMALL }, |_, _| Ok(()))
        .await?;
    let [alone, near, far] = [Keelmq::NAME, "near", "far"].map(|name| report.median(name, RATE));
    report.hold("near, as a share of W3", near / alone, AtLeast(1.0 / 3.0));
    report.hold(
        "far, as a ratio to waiting for each batch",
        far / STOP_AND_WAIT,
        AtLeast(10.0),
    );
    Ok(())
}

/// Each system has three processes on this machine, which share its disk and its cores.
pub async fn groups(setup: &Setup, report: &mut Report) -> anyhow::Result<()> {
    let mut systems: Vec<Box<dyn System>> = vec![Box::new(
        KeelmqGroup::start(&setup.binary, &setup.scratch).await?,
    )];
    for peer in &setup.peers {
        systems.extend(peer.start_cluster(&setup.scratch).await?);
    }
    let contest = Contest::warmed_up(setup, systems).await?;
    let races = [
        ("W1", Load::Puts { connections: 1 }, 1.2),
        ("W2", Load::Puts { connections: 64 }, 3.0),
        ("W3", Load::Through { size: SMALL }, 3.0),
        ("W4", Load::Through { size: LARGE }, 1.5),
    ];
    for (name, load, target) in races {
        report.begin_part(format!("Group {name}"));
        contest.race(report, load, target).await?;
    }
    Ok(())
}
