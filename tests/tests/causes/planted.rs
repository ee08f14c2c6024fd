//! Each cause is named, and the three shares agree with the program's own measurement.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ptagent_tests::causes::{self, Caught, catch};
use ptagent_tests::{Ptagent, Running, Test, number, require, tests, words, workload};

pub const TESTS: &[Test] = tests![
    a_cpu_loop,
    a_sleep,
    a_contended_mutex,
    a_blocking_read,
    an_fsync,
    page_faults,
    competition_for_a_cpu,
    cgroup_throttling,
    a_goroutine_is_followed_off_its_thread,
    the_self_test_passes,
];

fn a_goroutine_is_followed_off_its_thread() {
    let (ptagent, mut leads) = (Ptagent::software(), String::new());
    let recording = ptagent.record(&["-t", "main.roam:latency>20ms"], &[&workload("server"), "roams"]);
    recording.expect_hits(2);
    for (snapshot, (kind, place, parked)) in
        recording.snapshots.iter().zip([("code", "main.crunch", 100), ("blocked", "main.awaitReply", 300)])
    {
        leads += &ptagent.run(&["report", snapshot["path"].as_str().unwrap()]).text();
        let (cause, blocked) = (&snapshot["cause"], number(&snapshot["blocked_ns"]) / 1_000_000);
        assert!(snapshot["follows"] == "goroutine" && cause["kind"] == kind && cause["estimated"] == true, "{leads}");
        assert!(words(&cause["stack"]).contains(&place) && blocked.abs_diff(parked) < 40, "{leads}");
    }
    assert!(leads.contains("chiefly parked by Go") && !leads.contains("bystander"), "{leads}");
}

fn the_self_test_passes() {
    let printed = Ptagent::software().run(&["doctor", "--self-test"]).expect_status(0).text();
    assert!(printed.contains("the software recorder found the right functions"), "{printed}");
    assert!(printed.contains("ok      breakpoints"), "{printed}");
}

/// Hundredths of a second for which the hypervisor has withheld a CPU.
fn stolen() -> String {
    fs::read_to_string("/proc/stat").unwrap().split_whitespace().nth(8).unwrap().into()
}

/// The program's clocks leave out stolen time, which the scheduler's records cannot. So a run that had some is repeated.
fn check(plant: impl Fn(&Ptagent) -> Caught) {
    for attempts_left in (0..5).rev() {
        let before = stolen();
        let Caught { snapshot, printed, lead } = plant(&Ptagent::software());
        let [wall, cpu, runnable] = ["slow", "cpu", "runnable"].map(|label| printed.figures(label)[0]);
        // Some kernels leave throttling out of the time that they say a thread waited.
        let runnable = if snapshot["cause"]["kind"] == "throttled" { wall - cpu } else { runnable };
        let own = [cpu, runnable, wall.saturating_sub(cpu + runnable)];
        let shares = ["on_cpu_ns", "runnable_ns", "blocked_ns"].map(|field| number(&snapshot[field]));
        assert_eq!(shares.iter().sum::<u64>(), number(&snapshot["latency_ns"]));
        let worst = own.iter().zip(shares).map(|(own, share)| own.abs_diff(share)).max().unwrap();
        if worst * 20 <= wall {
            return eprintln!("{lead}\n   (the shares are within {:.2}%)", worst as f64 * 100.0 / wall as f64);
        }
        assert!(attempts_left > 0 && stolen() != before, "{shares:?} against {own:?} in\n{lead}");
    }
}

fn a_cpu_loop() {
    check(|ptagent| {
        let caught = causes::a_cpu_loop(ptagent);
        let (cost, samples) = (number(&caught.snapshot["sampling_ns"]), number(&caught.snapshot["samples"]));
        assert!(cost >= samples * 500 && caught.lead.contains("sampling took"), "{}", caught.lead);
        caught
    });
}

fn a_sleep() {
    check(causes::a_sleep);
}

fn a_contended_mutex() {
    check(causes::a_contended_mutex);
}

fn a_blocking_read() {
    check(|ptagent| {
        let caught = catch(ptagent, &[], "reads", |target| {
            target.go();
            target.wait_for("reading");
            std::thread::sleep(Duration::from_millis(200));
            target.go();
        });
        caught.expect_cause("blocked", &["chiefly blocked in read", "await_request", "woken by another process"]);
        let waits = &ptagent.report(&caught.snapshot)["waits"];
        assert!(waits[0]["syscall"] == "read" && waits[0]["party"]["kind"] == "another_process", "{waits}");
        assert!(waits[0]["stack"].as_array().unwrap().contains(&"await_request".into()), "{waits}");
        caught
    });
}

fn an_fsync() {
    check(|ptagent| {
        let caught = catch(ptagent, &["env", concat!("DISK=", env!("CARGO_TARGET_TMPDIR"))], "syncs", Running::go);
        // A fast disk leaves most of the time to the kernel's own work.
        let kind = if caught.snapshot["cause"]["kind"] == "kernel" { "kernel" } else { "blocked" };
        caught.expect_cause(kind, &["fsync < commit"]);
        assert_eq!(caught.snapshot["cause"]["syscall"], "fsync");
        caught
    });
}

fn page_faults() {
    check(|ptagent| {
        let caught = catch(ptagent, &[], "faults", Running::go);
        caught.expect_cause("page_faults", &["chiefly taking page faults", "in touch_pages"]);
        assert!((65_536..65_600).contains(&number(&caught.snapshot["page_faults"])), "{}", caught.lead);
        caught
    });
}

fn competition_for_a_cpu() {
    let spin = |_| {
        let command = ["-n", "-20", "taskset", "1", &workload("causes"), "spins"];
        let mut spinner = Running::start(Command::new("nice").args(command));
        spinner.wait_for("spinning");
        spinner
    };
    check(|ptagent| {
        let mut rivals = Vec::new();
        let caught = catch(ptagent, &["taskset", "1"], "computes_briefly", |target| {
            rivals.extend((0..4).map(spin));
            target.go();
            target.wait_for("slow");
            rivals.clear();
        });
        caught.expect_cause("competition", &["chiefly waiting for a CPU", "behind another process"]);
        assert_eq!(caught.snapshot["throttled_ns"], 0);
        caught
    });
}

/// A cgroup that allows a fifth of a CPU, and has first call on it.
struct Limited(PathBuf);

impl Limited {
    fn new() -> Self {
        let version_1 = [("cpu.cfs_period_us", "50000"), ("cpu.cfs_quota_us", "10000"), ("cpu.shares", "102400")];
        let version_1 = ("/sys/fs/cgroup/cpu", &version_1[..]);
        let version_2 = ("/sys/fs/cgroup", &[("cpu.max", "10000 50000"), ("cpu.weight", "10000")][..]);
        let (root, settings) = if Path::new(version_1.0).exists() { version_1 } else { version_2 };
        let group = Self(Path::new(root).join(format!("ptagent-test-{}", std::process::id())));
        let made = fs::create_dir(&group.0).is_ok();
        let is_set = |(name, value): &(&str, &str)| fs::write(group.0.join(name), value).is_ok();
        require(made && settings.iter().all(is_set), "a cgroup with a CPU limit cannot be made");
        group
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

fn cgroup_throttling() {
    check(|ptagent| {
        let group = Limited::new();
        let caught = catch(ptagent, &[], "computes_briefly", |target| {
            fs::write(group.0.join("cgroup.procs"), target.pid()).unwrap();
            target.go();
        });
        caught.expect_cause("throttled", &["chiefly throttled by its cgroup's CPU limit"]);
        let [throttled, runnable] = ["throttled_ns", "runnable_ns"].map(|field| number(&caught.snapshot[field]));
        assert!(throttled > runnable * 8 / 10, "{}", caught.lead);
        caught
    });
}
