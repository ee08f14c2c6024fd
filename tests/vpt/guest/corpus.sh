#!/bin/bash
# Records real programs with Intel PT into the current directory, for `cargo xtask corpus`.
#
#   corpus.sh programs   several programs, and the PT modes that change how a trace is decoded
#   corpus.sh large      sqlite3 alone, on ten times the rows
set -euo pipefail

# record NAME TERMS COMMAND...
#
# mtc_period=9 keeps the share of timing packets near what it is at native speed. Without
# --no-buildid-mmap, perf does not save the guest's vDSO.
record() {
    echo "recording $1"
    perf --buildid-dir "$PWD/.debug" record -q --no-bpf-event --no-buildid-mmap -o "$1.data" \
        -m,64M -e "intel_pt/mtc_period=9$2/u" "${@:3}" >/dev/null
}

# query ROWS
query() {
    echo "create table t(a, b);
     with recursive n(i) as (select 1 union all select i + 1 from n where i < $1)
     insert into t select i * 7919 % ($1 + 2007), printf('row %d', i) from n;
     create index by_a on t(a);
     select count(*), sum(length(x.b)) from t x join t y on x.a = y.a + 1 group by x.a % 10;"
}

if [ "$1" = large ]; then
    record sqlite3-large '' sqlite3 :memory: "$(query 80000)"
    exit
fi

sql=$(query 8000)
record sqlite3 '' sqlite3 :memory: "$sql"
record sqlite3-cyc ,cyc=1 sqlite3 :memory: "$sql"
record sqlite3-noretcomp ,noretcomp sqlite3 :memory: "$sql"
record python3 '' python3 -c '
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
print(fib(21), len(sorted({str(i * 7919 % 10007): i for i in range(10000)})))'
# shellcheck disable=SC2016 # Perl's variables.
record perl '' perl -e '
my %h;
for (1 .. 15000) { my $s = "key " . $_ * 7919 % 10007; $s =~ s/(\d+)/<$1>/; $h{$s}++ }
print scalar(sort keys %h)'
record gzip '' gzip -c /usr/lib/x86_64-linux-gnu/libc.so.6

seq 20000 | awk '{ print "user" $1 * 7919 % 1009, $1 * 104729 % 100003, "/item/" $1 % 97 }' >/tmp/table
# shellcheck disable=SC2016 # awk's fields.
record awk '' awk '
{ sub(/item/, "page", $3); sum[$1 $3] += $2 }
END { for (key in sum) printf "%s %.1f\n", toupper(key), sum[key] / NR }' /tmp/table
record sort '' sort -k1,1 -k2,2n /tmp/table
