//! Rust names: a trait method, a generic with two instances, and an async function.

use std::hint::black_box;
use std::task::{Context, Waker};

struct Db(u64);
struct OrderId(u32);

trait Store {
    fn get(&self, key: &str, limit: i32) -> i16;
}

impl Store for Db {
    #[inline(never)]
    fn get(&self, key: &str, limit: i32) -> i16 {
        black_box((self.0, key, limit));
        black_box(-1)
    }
}

impl Db {
    #[inline(never)]
    fn cancel(&self, id: OrderId) {
        black_box((self.0, id.0));
    }
}

#[inline(never)]
fn encode<T: Copy>(value: T) -> T {
    black_box(value)
}

#[inline(never)]
async fn fetch(id: u64) -> u64 {
    black_box(id)
}

fn main() {
    let db = black_box(Db(1));
    black_box(db.get(black_box("key"), black_box(3)));
    db.cancel(black_box(OrderId(1)));
    black_box((encode(black_box(1u8)), encode(black_box(1u64))));
    let _ = std::pin::pin!(fetch(1)).poll(&mut Context::from_waker(Waker::noop()));
}
