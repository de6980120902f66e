//! A log with every record that format 2 adds. With `RECORD_FIXTURES` set, it becomes that format's fixture.

use std::path::Path;

use keelmq_storage::disk::Disk;

use super::{HOUR, Put, Scenario};

const HOURS_PER_YEAR: u32 = 8766;

fn files(shop: &Scenario) -> impl Iterator<Item = (String, Vec<u8>)> {
    shop.node.disk.list().unwrap().into_iter().map(|name| {
        let file = shop.node.disk.open(&name).unwrap();
        let mut bytes = vec![0; file.length().unwrap() as usize];
        file.read_at(&mut bytes, 0).unwrap();
        (name, bytes)
    })
}

fn damage(shop: &Scenario, body: &[u8]) {
    for (name, bytes) in files(shop) {
        if let Some(offset) = bytes.windows(body.len()).position(|window| window == body) {
            shop.node
                .disk
                .open(&name)
                .unwrap()
                .write_at(b"?", offset as u64)
                .unwrap();
        }
    }
}

fn save(shop: &mut Scenario) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/format-2");
    std::fs::remove_dir_all(&folder).unwrap();
    std::fs::create_dir(&folder).unwrap();
    let last = format!("{:010}.seg", shop.node.engine.flush().segment());
    for (name, bytes) in files(shop) {
        if name == "manifest" || (name.ends_with(".seg") && name <= last) {
            std::fs::write(folder.join(name), bytes).unwrap();
        }
    }
}

#[test]
fn the_records_of_the_second_format_survive_compaction_and_a_restart() {
    let mut shop = Scenario::with("DEF QL(Q)");
    let typed = Put::to("Q", "sound").property("amount", 120);
    shop.store(typed.expiry(120 * HOURS_PER_YEAR * HOUR));
    shop.store(Put::to("Q", "a body to damage"));
    shop.step_clock(-20 * 3600 * i64::from(HOURS_PER_YEAR));
    let expires_at = shop.browse("Q")[0].stamp.expires_at;
    damage(&shop, b"a body to damage");
    shop.compact_everything();
    shop.mqsc("DEF QL(PARKED)");
    shop.store(Put::to("PARKED", "expired").expiry(HOUR));
    shop.reject_next("PARKED");
    shop.wait(HOUR);
    shop.restart();
    assert_eq!(shop.only_message("Q").stamp.expires_at, expires_at);
    assert_eq!(shop.depth("Q"), 2);
    assert!(shop.list("PARKED", None)[0].expired);
    if std::env::var_os("RECORD_FIXTURES").is_some() {
        save(&mut shop);
    }
}
