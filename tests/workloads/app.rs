//! Rust names and panics.

use std::hint::black_box;
use std::time::{Duration, Instant};

const SLOW: Duration = Duration::from_millis(200);

trait Store {
    fn get(&self, wait: Duration) -> u64;
}

struct Db;
struct Cache;

impl Store for Db {
    #[inline(never)]
    fn get(&self, wait: Duration) -> u64 {
        std::thread::sleep(wait);
        black_box(1)
    }
}

impl Store for Cache {
    #[inline(never)]
    fn get(&self, wait: Duration) -> u64 {
        std::thread::sleep(wait);
        black_box(2)
    }
}

#[inline(never)]
fn encode<T: Into<u64>>(value: T) -> u64 {
    black_box(value.into() + size_of::<T>() as u64)
}

#[inline(never)]
fn risky(panics: bool, wait: Duration) -> u64 {
    std::thread::sleep(wait);
    assert!(!panics, "thrown");
    black_box(3)
}

fn attempt(panics: bool, wait: Duration) {
    let outcome = std::panic::catch_unwind(|| risky(black_box(panics), black_box(wait)));
    println!("{}", if outcome.is_ok() { "returned" } else { "caught" });
}

fn main() {
    std::panic::set_hook(Box::new(|_| {}));
    match std::env::args().nth(1).as_deref() {
        Some("gets") => {
            for _ in 0..4000 {
                black_box(Db.get(black_box(Duration::ZERO)));
            }
            black_box(Cache.get(black_box(4 * SLOW)));
            black_box(Db.get(black_box(SLOW)));
            black_box(encode(black_box(1u8)) + encode(black_box(1u32)));
        }
        Some("panics") => {
            attempt(true, Duration::ZERO);
            std::thread::sleep(3 * SLOW);
            let began = Instant::now();
            attempt(false, Duration::ZERO);
            println!("near {}", began.elapsed().as_nanos());
            attempt(false, SLOW);
        }
        Some("threads") => std::thread::scope(|scope| {
            for panics in [false, true] {
                scope.spawn(move || attempt(panics, Duration::ZERO));
            }
        }),
        _ => std::process::exit(2),
    }
    println!("done");
}
