//! A browser sends a POST again by itself if its connection closes before the answer. So the console gives each change
//! an id, and one that comes again is refused.

use std::collections::VecDeque;

use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use crate::frontend::http::failure::Failure;

const HEADER: &str = "console-request";
/// A repeat follows its original at once, so few are needed.
const REMEMBERED: usize = 1024;

/// The ids of the latest changes, oldest first.
#[derive(Default)]
pub struct Repeats(Mutex<VecDeque<u64>>);

impl Repeats {
    pub fn check(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let Some(id) = headers
            .get(HEADER)
            .and_then(|id| id.to_str().ok()?.parse().ok())
        else {
            return Ok(());
        };
        let mut seen = self.0.lock();
        if seen.contains(&id) {
            return Err(Failure::new(
                StatusCode::CONFLICT,
                "The broker's answer was lost, and the request was not run again.",
            ));
        }
        if seen.len() == REMEMBERED {
            seen.pop_front();
        }
        seen.push_back(id);
        Ok(())
    }
}
