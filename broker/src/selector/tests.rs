use keelmq_protocol::{Descriptor, MessageId, PropertyValue};

use super::*;
use crate::journal::Envelope;

fn order() -> Envelope {
    let mut descriptor = Descriptor {
        correl_id: Some("c7".into()),
        key: Some("k".into()),
        ..Descriptor::default()
    };
    let properties: [(&str, PropertyValue); 9] = [
        ("region", "eu".into()),
        ("note", "it's 100% é_x".into()),
        ("digits", "2".into()),
        ("count", 7.into()),
        ("small", 2i8.into()),
        ("price", 1.1f32.into()),
        ("rush", true.into()),
        ("nothing", PropertyValue::Null),
        ("blob", vec![1].into()),
    ];
    descriptor.set_properties(properties.map(|(name, value)| (name.to_owned(), value)));
    descriptor.extension.set_subject("Order");
    descriptor.extension.set_key_sequence(3);
    descriptor.extension.set_sender_id(&"mine".into());
    Envelope::new(5_000_000, "shop".into(), descriptor)
}

#[track_caller]
fn assert_all(expected: Option<bool>, selectors: &str) {
    let envelope = order();
    let message = Subject::new(&envelope, MessageId([0; 24]), 4, true);
    for selector in selectors.split(';') {
        let expression = Expression::parse(selector).unwrap().unwrap();
        assert_eq!(expression.root.test(&message), expected, "{selector}");
    }
}

#[test]
fn these_are_true() {
    assert_all(
        Some(true),
        "region = 'eu'; rush; rush = TRUE; not FALSE; count between 7 and 7; count NOT BETWEEN 8 AND 9;
        7 / 2 = 3; 7 / 2. = 3.5; 1 + 2 * 3 = count; -count = - 7; small = 2.0; 010 = 8; 0x1E+1 = 31; 1e-1 = .1;
        2147483647 + 1 < 0; 2147483647L + 1 > 0; -9223372036854775808 / -1 < 0; price = 1.1f; price <> 1.1;
        region IN ('us', 'eu'); region NOT IN ('EU'); note LIKE 'it''s%'; note LIKE '%0!% _!__' ESCAPE '!';
        note LIKE '%1_0%'; region LIKE '%e%u%'; missing IS NULL; nothing IS NULL; Region IS NULL; blob IS NOT NULL;
        missing = 1 OR rush; NOT (missing = 1 AND FALSE); NOT digits = 2; TRUE OR FALSE AND FALSE;
        JMSDeliveryMode = 'PERSISTENT'; JMSPriority = 4; JMSTimestamp = 5000; JMSCorrelationID = 'c7';
        JMSType = 'Order'; JMSMessageID = 'ID:AMQP_NO_PREFIX:mine'; JMSXGroupID = 'k'; JMSXGroupSeq = 3;
        JMSXUserID = 'shop'",
    );
}

#[test]
fn these_are_false() {
    assert_all(
        Some(false),
        "digits = 2; digits <> 2; digits > 1; region > region; rush = 'true'; blob = blob; count LIKE '7';
        count IN ('7'); region NOT BETWEEN 1 AND 2; missing = 1 AND FALSE; region LIKE 'e'; region LIKE 'eu_';
        region LIKE 'eu%u'; region LIKE '%u%e%'; 0.0 / 0 = 0.0 / 0",
    );
}

#[test]
fn these_are_unknown() {
    assert_all(
        None,
        "missing; missing = 1; 1 = missing; NOT missing <> 1; missing + 1 = 1; count / 0 = 1; region + 1 = 1;
        missing IN ('a'); missing NOT LIKE '%'; missing NOT BETWEEN 1 AND 2; rush AND missing; FALSE OR nothing",
    );
}

#[test]
fn a_bad_selector_is_refused_with_its_position() {
    let deep = "(".repeat(5000);
    let cases = [
        ("region = ", 10, "found the end"),
        ("é = 'eu", 5, "closing quote"),
        ("a != 1", 3, "<>"),
        ("a = \"x\"", 5, "single quotes"),
        ("a = NULL", 5, "IS"),
        ("a = 1 b", 7, "an operator"),
        ("a < 'x'", 5, "a number is needed"),
        ("a AND 1 + 2", 7, "a condition is needed"),
        ("a IN (1)", 7, "a string"),
        ("a LIKE 'x' ESCAPE 'ab'", 19, "one character"),
        ("a = 9223372036854775808", 5, "not a number"),
        ("a = 09", 5, "not a number"),
        ("JMSXDeliveryCount > 1", 1, "can change"),
        (&deep, 66, "nested"),
    ];
    for (selector, position, hint) in cases {
        let text = Expression::parse(selector).unwrap_err().text;
        assert!(
            text.contains(&format!("character {position}:")) && text.contains(hint),
            "{selector}: {text}"
        );
    }
    assert!(Expression::parse(" \r\n").unwrap().is_none());
}

#[test]
fn like_agrees_with_a_matcher_that_backtracks() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut draw = |alphabet: &[char]| -> String {
        let length = random.usize(..8);
        (0..length)
            .map(|_| *random.choice(alphabet).unwrap())
            .collect()
    };
    for _ in 0..20_000 {
        let pattern = draw(&['a', 'é', '%', '_']);
        let text = draw(&['a', 'é']);
        assert_eq!(
            Pattern::new(&pattern, None).unwrap().matches(&text),
            wildmatch::WildMatchPattern::<'%', '_'>::new(&pattern).matches(&text),
            "{text} LIKE {pattern}"
        );
    }
}
