#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| keelmq::testing::fuzzing::selector(bytes));
