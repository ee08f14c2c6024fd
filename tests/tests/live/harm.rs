//! A probed program runs exactly as it does untraced, and each call that returns is timed.

use std::process::Command;

use ptagent_tests::{Ptagent, Recording, Running, Signal, Test, number, tests, workload};

pub const TESTS: &[Test] = tests![
    programs_that_can_be_preempted_share_no_stack,
    a_cpp_exception_is_caught,
    a_rust_panic_is_caught,
    longjmp_leaves_no_stale_timer,
    coroutines_switch_stacks_and_threads,
    goroutines_move_and_grow,
    a_seccomp_filter_sees_no_new_system_call,
    a_backtrace_is_whole,
    data_among_code_is_left_alone,
    sigkill_leaves_no_probe_and_no_semaphore,
    sigkill_leaves_a_command_running,
];

/// Records a workload, and checks that it prints what it does when untraced, times apart.
fn undisturbed(options: &[&str], program: &str, scenario: &str) -> Recording {
    let program = workload(program);
    let untraced = Running::start(Command::new(&program).arg(scenario)).finish().expect_status(0);
    let recording = Ptagent::software().record(options, &[&program, scenario]);
    let is_own = |line: &&String| !["{", "near ", "slow "].iter().any(|start| line.starts_with(start));
    let [traced, untraced] = [&recording.output, &untraced].map(|run| Vec::from_iter(run.lines.iter().filter(is_own)));
    assert_eq!(traced, untraced);
    recording
}

fn a_cpp_exception_is_caught() {
    for timing in ["--timing=exact", "--timing=lazy"] {
        let recording = undisturbed(&["-t", "risky:latency>100ms", timing], "book", "throws");
        assert!(recording.output.lines.contains(&"caught thrown".into()));
        assert!(number(&recording.expect_slow(1, 100.0)["latency_ns"]) <= recording.output.figures("slow")[0]);
    }
}

fn a_rust_panic_is_caught() {
    let recording = undisturbed(&["-t", "app::risky:latency>100ms"], "app", "panics");
    recording.expect_slow(1, 100.0);
    assert_eq!([recording.count("calls"), recording.count("untimed")], [3, 1]);
}

fn longjmp_leaves_no_stale_timer() {
    let recording = undisturbed(&["-t", "middle:latency>100ms", "--timing=exact"], "flow", "longjmps");
    recording.expect_slow(1, 100.0);
    assert_eq!([recording.count("calls"), recording.count("untimed")], [1002, 1000]);
}

fn coroutines_switch_stacks_and_threads() {
    let recording = undisturbed(&["-t", "yields:latency>100ms", "--timing=lazy"], "flow", "coroutines");
    let snapshot = recording.expect_slow(1, 100.0);
    assert!(snapshot["tid"] != snapshot["pid"] && recording.summary["timing"] == "exact", "{recording:#?}");
    assert_eq!(recording.count("untimed"), 0);
}

fn goroutines_move_and_grow() {
    let recording = undisturbed(&["-t", "main.work:latency>=10ms"], "server", "goroutines");
    recording.expect_hits(100);
    assert_eq!([recording.count("calls"), recording.count("untimed")], [100, 0]);
}

fn a_seccomp_filter_sees_no_new_system_call() {
    undisturbed(&["-t", "leaf:latency>50ms"], "flow", "confined").expect_hits(1);
}

fn a_backtrace_is_whole() {
    undisturbed(&["-t", "count_frames:latency>50ms"], "flow", "backtraces").expect_hits(1);
}

fn data_among_code_is_left_alone() {
    let recording = undisturbed(&["-t", "mixed:latency>50ms && u32(ret)==0x43c3c3c3"], "flow", "assembly");
    recording.expect_hits(1);
}

fn sigkill_leaves_no_probe_and_no_semaphore() {
    let mut target = Running::held(&[&workload("usdt"), "semaphore"]);
    let (ptagent, pid) = (Ptagent::software(), target.pid());
    let code = || {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let range = maps.lines().find(|line| line.contains("r-xp")).unwrap().split([' ', '-']);
        let bounds = Vec::from_iter(range.take(2).map(|hex| u64::from_str_radix(hex, 16).unwrap()));
        let mut code = vec![0; (bounds[1] - bounds[0]) as usize];
        let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
        std::os::unix::fs::FileExt::read_exact_at(&memory, &mut code, bounds[0]).unwrap();
        code
    };
    let untouched = code();
    let mut agent = ptagent.arm(&["-t", "usdt:app:req_start", "-t", "begin:latency>1s", "-p", &pid]);
    target.go();
    assert_ne!(target.wait_for("semaphore"), "semaphore 0");
    assert!(code() != untouched);
    agent.signal(Signal::KILL);
    agent.finish();
    target.go();
    assert_eq!(target.wait_for("semaphore"), "semaphore 0");
    assert!(code() == untouched);
    target.finish().expect_status(0);
}

fn sigkill_leaves_a_command_running() {
    let ptagent = Ptagent::software();
    let mut agent = ptagent.arm(&["-t", "func:latency>10s", "--", &workload("stall"), "steady"]);
    agent.signal(Signal::KILL);
    assert!(agent.finish().expect_status(128 + 9).lines.contains(&"done".into()));
}

/// Two runs of one program on one CPU would overwrite each other's variables there, and the kernel would fault.
fn programs_that_can_be_preempted_share_no_stack() {
    let (ptagent, target) = (Ptagent::software(), Running::held(&[&workload("stall"), "sleeps"]));
    let agent = ptagent.arm(&[
        "-p",
        &target.pid(),
        "-t",
        "func:latency>1s && arg0==1",
        "--timing=lazy",
        "-t",
        "syscall:fsync:ret<0",
    ]);
    let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", agent.pid())).unwrap();
    let described = String::from_iter(descriptors.filter_map(|entry| std::fs::read_to_string(entry.ok()?.path()).ok()));
    let ids = described.lines().filter_map(|line| line.strip_prefix("prog_id:\t"));
    let programs = Running::start(Command::new(workload("bpf-stacks")).args(ids)).finish().expect_status(0);
    assert!(!programs.figures("probe").is_empty(), "{programs:#?}");
    for name in ["probe", "run_command", "sys_enter", "sys_exit"] {
        assert!(!programs.figures(name).contains(&1), "{name} in {programs:#?}");
    }
    // This one runs with preemption off, and shows that a stack of its own would be noticed.
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version = Vec::from_iter(release.split(['.', '-']).take(2).map(|part| part.parse::<u32>().unwrap()));
    assert_eq!(programs.figures("lazy_exit") == [1], version >= vec![6, 13], "{programs:#?}");
}
