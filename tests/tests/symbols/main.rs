//! Stacks and their names, in each language and from each source of symbols.

fn main() {
    ptagent_tests::run_suite(&[], || {});
}
