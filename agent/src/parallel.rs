/// Runs two jobs at once, the first on another thread.
pub fn both<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        (first.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second)
    })
}

/// Does the work on every CPU, and takes the results in the order of the items. Few are held at once.
pub fn in_order<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync, mut take: impl FnMut(&T, R)) {
    let (threads, work) = (std::thread::available_parallelism().map_or(1, usize::from), &work);
    std::thread::scope(|scope| {
        let results = Vec::from_iter((0..threads).map(|first| {
            let (sender, results) = std::sync::mpsc::sync_channel(2);
            scope.spawn(move || items.iter().skip(first).step_by(threads).all(|item| sender.send(work(item)).is_ok()));
            results
        }));
        for (item, results) in items.iter().zip(results.iter().cycle()) {
            take(item, results.recv().expect("the work does not panic"));
        }
    });
}
