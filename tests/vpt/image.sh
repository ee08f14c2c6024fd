#!/bin/bash
# Builds the virtual machine from Debian's packages. `cargo xtask vm` runs it as root, in a mount
# namespace of its own, and again whenever this file changes.
#
#   image.sh DIRECTORY OWNER
#
# DIRECTORY/root          a Debian 13 tree: QEMU, and the guest's programs
# DIRECTORY/kernels/X.Y   vmlinuz and initrd of each stock kernel
set -euo pipefail

out=$1
owner=$2
root=$out/root
export DEBIAN_FRONTEND=noninteractive LC_ALL=C PATH=$PATH:/usr/sbin:/sbin
exec 3>&2 >"$out/log" 2>&1
trap '[ $? = 0 ] || tail "$out/log" >&3; chown -hR "$owner" "$out"' EXIT

packages=(bpftrace busybox-static cpio gzip kmod libstdc++6 perl python3-minimal redis-server redis-tools sqlite3
    util-linux xz-utils)
backports=(linux-perf qemu-system-x86)

in_root() { chroot "$root" "$@"; }

host_mirror() {
    # shellcheck disable=SC2016 # apt expands this.
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' 'Identifier: Packages' | sed -n 1p
}

make_root() {
    local mirror=${DEBIAN_MIRROR:-$(host_mirror)}
    if [ -z "$mirror" ]; then
        echo "apt knows no Debian mirror: run 'apt-get update', or set DEBIAN_MIRROR to the URL of one"
        exit 1
    fi
    debootstrap --variant=minbase trixie "$root" "$mirror"
    cp /etc/hosts /etc/resolv.conf "$root/etc/"
    apt-config dump | sed -n '/^Acquire::.*proxy/Ip' >"$root/etc/apt/apt.conf.d/90proxy"
    printf 'deb %s %s main\n' "$mirror" trixie-backports "$mirror" bookworm >>"$root/etc/apt/sources.list"
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
    in_root apt-get update
    in_root apt-get install -y --no-install-recommends "${packages[@]}"
    in_root apt-get install -y --no-install-recommends -t trixie-backports "${backports[@]}"
}

# Unpacks the current kernel of a suite, and packs an initrd that can mount the host's directories.
make_kernel() {
    local suite=$1 work=/tmp/kernel image release parts kernel module count=10
    image=$(in_root apt-cache depends -t "$suite" linux-image-amd64 | grep -o 'linux-image-[0-9].*' | sed -n 1p)
    release=${image#linux-image-}
    kernel=$out/kernels/$(cut -d. -f1,2 <<<"$release")
    mkdir -p "$kernel" "$root$work"/initrd/{bin,modules,control}

    # Newer kernels are split: the image package only depends on the binary and the modules.
    mapfile -t parts < <(in_root apt-cache depends "$image" | grep -oE 'linux-(binary|modules)-[0-9].*' || echo "$image")
    in_root env -C $work apt-get download "${parts[@]}"
    in_root find $work -maxdepth 1 -name '*.deb' -exec dpkg -x {} $work/tree ';'
    find "$root$work/tree" -type f -name 'vmlinuz*' -exec cp {} "$kernel/vmlinuz" ';'

    [ -e "$root$work/tree/lib" ] || ln -s usr/lib "$root$work/tree/lib"
    in_root depmod -b $work/tree "$release"
    # modprobe fails for a module that is built in.
    { in_root modprobe -q -d $work/tree -S "$release" -a --show-depends virtio_pci 9pnet_virtio 9p || true; } |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            count=$((count + 1))
            in_root xz -dcf "$module" >"$root$work/initrd/modules/$count.ko"
        done
    cp "$root/usr/bin/busybox" "$root$work/initrd/bin/"
    install /dev/stdin "$root$work/initrd/init" <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*.ko; do insmod "$module"; done
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=none control /control
exec sh /control/boot.sh
END
    in_root env -C $work/initrd sh -c 'find . | cpio --quiet -o -H newc' >"$kernel/initrd"
    rm -rf "${root:?}$work"
}

make_root
for suite in bookworm trixie trixie-backports; do
    make_kernel $suite
done
in_root apt-get clean
echo '127.0.0.1 localhost' >"$root/etc/hosts"
