//! Medians, ratios and the chart.

use std::fmt::{self, Write};

/// Each measure, what it is compared with, and the ratio that we aim for.
const RATIOS: [(&str, &str, f64); 35] = [
    ("to the effect: txoutbox, log-only", "to the effect: Debezium", 1.0),
    ("into Kafka: txoutbox, log-only", "into Kafka: Debezium", 2.0),
    (
        "a message's processor time in PostgreSQL: txoutbox, log-only",
        "a message's processor time in PostgreSQL: txoutbox, rows",
        0.55,
    ),
    ("a message's log: txoutbox, log-only", "a message's log: txoutbox, rows", 0.3),
    ("log-only to Kafka", "Debezium Engine to Kafka", 5.0),
    ("txoutbox, log-only, 2 ms acknowledgement", "obix, 2 ms acknowledgement", 1.0),
    ("NATS, without the database's time", "NATS, bare client", 0.8),
    ("RabbitMQ, without the database's time", "RabbitMQ, bare client", 0.8),
    ("SQS, without the database's time", "SQS, bare client", 0.8),
    ("four relays on a slow link", "one relay on a slow link", 3.5),
    ("txoutbox, log-only", "obix", 1.0),
    ("txoutbox, marking", "textbook loop", 1.5),
    ("txoutbox, marking", "SQL ceiling, marking", 0.8),
    ("txoutbox, deleting", "textbook loop", 3.0),
    ("txoutbox, deleting", "obix", 1.0),
    ("txoutbox, 2 ms acknowledgement", "obix, 2 ms acknowledgement", 1.5),
    ("txoutbox, 2 ms acknowledgement", "oxide-outbox, 2 ms acknowledgement", 1.5),
    ("under an old snapshot", "txoutbox, marking", 0.8),
    ("beside held rows", "txoutbox, marking", 0.8),
    ("ten times the backlog", "txoutbox, marking", 0.8),
    ("the backlog of an outage", "txoutbox, marking", 0.7),
    ("beside a route that is down", "txoutbox, marking", 0.9),
    ("MySQL", "MySQL, SQL ceiling", 0.7),
    ("SQLite", "SQLite, SQL ceiling", 0.85),
    ("CDC", "Debezium Engine", 1.5),
    ("CDC to Kafka", "Debezium Engine to Kafka", 1.5),
    ("polling to Kafka", "Debezium Engine to Kafka", 3.0),
    ("one key to Kafka, in transactions", "polling to Kafka", 0.5),
    ("consumer, one event in a transaction", "bare SQL, one event in a transaction", 0.7),
    ("consumer, 100 in a transaction", "bare SQL, 100 in a transaction", 0.7),
    ("consumer, 100 in a statement", "bare SQL, 100 in a statement", 0.7),
    ("one busy tenant among 1,000", "one outbox alone", 0.8),
    ("32 writers, enqueue", "32 writers, bare INSERT", 0.85),
    ("32 writers during cleanup", "32 writers before cleanup", 0.8),
    ("marking during cleanup", "marking before cleanup", 0.8),
];
const CHARTED: [&str; 9] = [
    "to the effect: txoutbox, log-only",
    "to the effect: txoutbox, rows",
    "to the effect: obix",
    "to the effect: Debezium",
    "to the effect: rows and an inbox.once loop",
    "into Kafka: no outbox",
    "into Kafka: txoutbox, log-only",
    "into Kafka: txoutbox, rows",
    "into Kafka: Debezium",
];

#[derive(Default)]
pub(crate) struct Report(Vec<(String, &'static str, Vec<f64>)>);

impl Report {
    pub(crate) fn add(&mut self, name: &str, unit: &'static str, value: f64) {
        eprintln!("{name}: {value:.1} {unit}");
        match self.0.iter_mut().find(|(have, ..)| have == name) {
            Some((.., values)) => values.push(value),
            None => self.0.push((name.to_owned(), unit, vec![value])),
        }
        self.0.iter_mut().for_each(|(.., values)| values.sort_by(f64::total_cmp));
    }

    pub(crate) fn rate(&mut self, name: &str, rows: u64, seconds: f64) {
        self.add(name, "per s", rows as f64 / seconds);
    }

    fn median(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(have, ..)| have == name).map(|(.., values)| values[values.len() / 2])
    }

    pub(crate) fn chart(&self) -> String {
        let bars: Vec<_> = CHARTED.into_iter().filter_map(|name| Some((name, self.median(name)?))).collect();
        let longest = bars.iter().fold(1.0, |longest, (_, rate)| rate.max(longest));
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 {}' font-family='sans-serif' font-size='13'>\n\
             <rect width='100%' height='100%' fill='white'/><text x='270' y='20'>Commits per second that are sustained, on two cores</text>\n",
            40 + 26 * bars.len()
        );
        for (position, (name, rate)) in bars.into_iter().enumerate() {
            let y = 32 + 26 * position;
            let width = 420.0 * rate / longest;
            let ours = name.contains("txoutbox");
            let _ = writeln!(
                svg,
                "<g transform='translate(270 {y})'><text x='-8' y='14' text-anchor='end'>{name}</text>\
                 <rect width='{width:.0}' height='19' fill='{}'/><text x='{:.0}' y='14'>{rate:.0}</text></g>",
                if ours { "#1f5fd1" } else { "#9aa5b3" },
                width + 6.0
            );
        }
        svg + "</svg>\n"
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Measure | Median | Range |\n|---|--:|--:|")?;
        for (name, unit, values) in &self.0 {
            let median = values[values.len() / 2];
            let digits = usize::from(values[0] < 100.0);
            writeln!(
                f,
                "| {name} | {median:.digits$} {unit} | {:.digits$} to {:.digits$} |",
                values[0],
                values[values.len() - 1]
            )?;
        }
        writeln!(f, "\n| Measure | Against | Ratio | Aim |\n|---|---|--:|--:|")?;
        for (name, against, aim) in RATIOS {
            if let Some((value, baseline)) = self.median(name).zip(self.median(against)) {
                writeln!(f, "| {name} | {against} | {:.2} | {aim} |", value / baseline)?;
            }
        }
        Ok(())
    }
}
