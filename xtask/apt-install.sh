#!/bin/bash
# Installs Debian packages without starting their services, now or at boot. Run as root.
#
#   apt-install.sh PACKAGE...
set -euo pipefail

export DEBIAN_FRONTEND=noninteractive PATH=$PATH:/usr/sbin:/sbin

# Maintainer scripts ask this program before they start a service. An administrator's own stays.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi

# One unreachable source fails the update, though it may hold nothing that is wanted here.
apt-get update -qq || true
apt-get install -qq -y --no-install-recommends -o DPkg::Lock::Timeout=600 -o Dpkg::Use-Pty=0 "$@"

for package; do
    if [ -x "/etc/init.d/$package" ]; then
        update-rc.d "$package" disable
    fi
done
