//! Gathers the figures, prints them, and holds keelmq to its targets.

use std::time::Duration;

use serde::Serialize;

/// One quantity, with its value in each round.
#[derive(Serialize)]
pub struct Figure {
    pub workload: String,
    pub subject: &'static str,
    pub unit: &'static str,
    pub median: f64,
    /// Lowest first.
    rounds: Vec<f64>,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Serialize)]
struct Target {
    workload: String,
    what: String,
    value: f64,
    bound: Bound,
    met: bool,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub figures: Vec<Figure>,
    targets: Vec<Target>,
    /// The one that is running.
    #[serde(skip)]
    pub workload: String,
}

/// In microseconds.
pub fn percentile(times: &mut [Duration], percent: usize) -> f64 {
    times
        .select_nth_unstable(times.len() * percent / 100)
        .1
        .as_secs_f64()
        * 1e6
}

impl Report {
    pub fn add(
        &mut self,
        subject: &'static str,
        readings: impl IntoIterator<Item = (&'static str, f64)>,
    ) {
        for (unit, value) in readings {
            let known = self.figures.iter().position(|figure| {
                (&figure.workload, figure.subject, figure.unit) == (&self.workload, subject, unit)
            });
            let index = known.unwrap_or_else(|| {
                self.figures.push(Figure {
                    workload: self.workload.clone(),
                    subject,
                    unit,
                    median: value,
                    rounds: Vec::new(),
                });
                self.figures.len() - 1
            });
            let Figure { rounds, median, .. } = &mut self.figures[index];
            rounds.insert(rounds.partition_point(|other| *other < value), value);
            *median = rounds[(rounds.len() - 1) / 2].midpoint(rounds[rounds.len() / 2]);
        }
    }

    /// None if that subject did not take part.
    pub fn find(&self, subject: &str, unit: &str) -> Option<f64> {
        self.current()
            .find(|figure| (figure.subject, figure.unit) == (subject, unit))
            .map(|figure| figure.median)
    }

    pub fn median(&self, subject: &str, unit: &str) -> f64 {
        self.find(subject, unit).expect("it was measured")
    }

    fn current(&self) -> impl Iterator<Item = &Figure> {
        self.figures
            .iter()
            .filter(|figure| figure.workload == self.workload)
    }

    pub fn hold(&mut self, what: impl Into<String>, value: f64, bound: Bound) {
        let met = match bound {
            Bound::AtLeast(least) => value >= least,
            Bound::AtMost(most) => value <= most,
        };
        self.targets.push(Target {
            workload: self.workload.clone(),
            what: what.into(),
            value,
            bound,
            met,
        });
    }

    /// For a workload with several parts. It prints the part that ends.
    pub fn begin_part(&mut self, name: String) {
        if self.current().next().is_some() {
            self.print_workload();
        }
        self.workload = name;
    }

    pub fn print_workload(&self) {
        let short = |value: f64| format!("{value:.*}", usize::from(value < 100.0));
        println!("{}", self.workload);
        for Figure {
            subject,
            unit,
            median,
            rounds,
            ..
        } in self.current()
        {
            let spread = match rounds[..] {
                [lowest, .., highest] => format!(" ({} to {})", short(lowest), short(highest)),
                _ => String::new(),
            };
            println!("  {subject:22} {:>8} {unit}{spread}", short(*median));
        }
        for Target {
            what,
            value,
            bound,
            met,
            ..
        } in self
            .targets
            .iter()
            .filter(|target| target.workload == self.workload)
        {
            let bound = match bound {
                Bound::AtLeast(least) => format!("at least {least:.2}"),
                Bound::AtMost(most) => format!("at most {most:.2}"),
            };
            let value = if value.is_nan() {
                "not measured".to_owned()
            } else {
                format!("{value:.2}")
            };
            println!(
                "  {} {what}: {value}, {bound}",
                if *met { "Met:   " } else { "MISSED:" }
            );
        }
    }

    pub fn missed(&self) -> usize {
        self.targets.iter().filter(|target| !target.met).count()
    }
}

#[test]
fn a_median_takes_the_rounds_of_one_subject_and_a_miss_is_counted() {
    let mut report = Report::default();
    report.add(
        "one",
        [
            ("ms", 9.0),
            ("ms", 1.0),
            ("MiB", 70.0),
            ("ms", 2.0),
            ("ms", 4.0),
        ],
    );
    report.add("other", [("ms", 50.0)]);
    assert_eq!(
        (report.find("one", "ms"), report.find("other", "MiB")),
        (Some(3.0), None)
    );
    for (value, bound) in [
        (2.0, Bound::AtLeast(2.0)),
        (2.1, Bound::AtMost(2.0)),
        (f64::NAN, Bound::AtMost(2.0)),
    ] {
        report.hold("ratio", value, bound);
    }
    assert_eq!(report.missed(), 2);
}
