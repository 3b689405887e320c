#!/bin/sh
# Installs the Debian packages of one set, and starts none of their servers, now or at boot.
# For a user who is not root, it prints the command that installs them.
set -eu

case ${1:-} in
venv) packages="python3-venv" ;;
test) packages="openssh-server openssh-client openssl locales tmux tcsh fish procps iproute2 git systemd
    gcc libc6-dev default-jdk-headless openmpi-bin parallel
    slurmctld slurmd slurm-client munge gridengine-master gridengine-exec gridengine-client" ;;
accounting) packages="iproute2 slurmctld slurmd slurm-client munge slurmdbd mariadb-server" ;;
bench) packages="openssh-server openssh-client iproute2 parallel rsync clustershell
    slurmctld slurmd slurm-client munge" ;;
*) echo "usage: $0 venv|test|accounting|bench" >&2; exit 2 ;;
esac

if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian. Install the equivalents of:" $packages >&2
    exit 0
fi

missing=
for package in $packages; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null || true)
    [ "$status" = installed ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ]; then
    printf 'Missing:%s\nTo install them:  sudo %s %s\n' "$missing" "$0" "$1" >&2
    [ "$1" = test ] || exit 1
    echo "Continuing: the tests that need them will skip." >&2
    exit 0
fi

policy=/usr/sbin/policy-rc.d
[ ! -e $policy ] || mv $policy $policy.before-gridtui
trap 'rm -f $policy; [ ! -e $policy.before-gridtui ] || mv $policy.before-gridtui $policy' EXIT
trap 'exit 1' INT TERM
printf '#!/bin/sh\nexit 101\n' >$policy
chmod +x $policy

new_servers=
for server in ssh munge slurmctld slurmd slurmdbd mariadb gridengine-master gridengine-exec exim4; do
    [ -e /etc/init.d/$server ] || new_servers="$new_servers $server"
done

export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -y -qq --no-install-recommends $missing
for server in $new_servers; do
    [ ! -e /etc/init.d/$server ] || update-rc.d $server disable
done
