//! A slow call through a trait object, a generic function and an inlined one.

use std::hint::black_box;
use std::time::{Duration, Instant};

trait Store {
    fn get(&self) -> u64;
}

struct Disk;

impl Store for Disk {
    #[inline(never)]
    fn get(&self) -> u64 {
        black_box(decode(black_box(3))) + 1
    }
}

#[inline(always)]
fn decode(seed: u32) -> u64 {
    black_box(spin(seed)) + 1
}

#[inline(never)]
fn spin<T: Into<u64>>(seed: T) -> u64 {
    let (began, mut value) = (Instant::now(), seed.into());
    while began.elapsed() < Duration::from_millis(150) {
        value = (0..20_000).fold(value, |value, turn| black_box(value ^ turn));
    }
    value
}

#[inline(never)]
fn request(store: &dyn Store) -> u64 {
    black_box(store.get()) + 1
}

fn main() {
    println!("ready");
    std::io::stdin().read_line(&mut String::new()).unwrap();
    black_box(request(black_box(&Disk)));
}
