#!/bin/sh
# The guest's first process, in the initrd: puts the root file system together and hands over to job.sh.
set -eu

# The root is a tmpfs, so that a host directory can be mounted at any path.
mkdir /image /new
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose image /image
mount -t tmpfs -o mode=755 root /new
cd /new
for directory in etc usr/bin usr/sbin usr/lib usr/lib64 usr/libexec usr/share; do
    mkdir -p $directory
    mount -o bind /image/$directory $directory
done
ln -s usr/bin usr/sbin usr/lib usr/lib64 .

mkdir -p dev proc root run/vpt sys tmp var
ln -s ../tmp var/tmp
mount -o move /control run/vpt
mount -t tmpfs tmpfs tmp
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t tracefs tracefs sys/kernel/tracing
mount -t debugfs debugfs sys/kernel/debug
mount -t bpf bpf sys/fs/bpf
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
mount -t devpts devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr

ip link set lo up
cd /
exec switch_root /new /bin/bash /run/vpt/job.sh
