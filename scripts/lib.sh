# shellcheck shell=bash
# What the set-up scripts share: messages, root, locks, Debian's packages and Rust.
# Each step looks before it installs, so a second run changes nothing and asks for no password.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin

# Everything that Debian does not package lives here, shared by all checkouts.
export RANKRUN_TESTS_CACHE=${RANKRUN_TESTS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rankrun-tests}

# Exists if these scripts installed Docker.
docker_is_ours=$RANKRUN_TESTS_CACHE/docker.installed

# What `cargo build` needs besides Rust.
# shellcheck disable=SC2034
build_packages=(ca-certificates gcc libc6-dev pkgconf libhwloc-dev libudev-dev)

rust_version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)

# The library that installs conda-forge's packages.
rattler='py-rattler==0.30.*'

say() { echo "==> $*" >&2; }

die() {
    echo "error: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "this step needs root, and sudo is missing. Have root run it, then try again: $*"
    fi
}

# Waits for the lock named $1, and holds it until the calling shell or subshell ends.
lock() {
    mkdir -p "$RANKRUN_TESTS_CACHE"
    touch "$RANKRUN_TESTS_CACHE/$1.lock" 2>/dev/null || true # Root may own it.
    exec 9<"$RANKRUN_TESTS_CACHE/$1.lock"
    flock --nonblock 9 && return
    say "waiting for another script, which holds $RANKRUN_TESTS_CACHE/$1.lock"
    flock 9
}

# Installs those of the named Debian packages that are missing, and starts none of their services.
install_packages() (
    command -v apt-get >/dev/null || die "this script installs Debian packages. Elsewhere, install these and use cargo: $*"
    lock apt
    missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing Debian packages: ${missing[*]}"
    as_root scripts/install-packages "${missing[@]}" >&2 9<&-
    [[ " ${missing[*]} " != *" docker.io "* ]] || touch "$docker_is_ours"
)

# Runs Docker's daemon until the calling script ends, if it is stopped and was installed for the tests.
# The user's own Docker is never started, since that may start their containers.
start_docker() {
    [[ -f $docker_is_ours ]] || return 0
    lock docker # Another checkout's tests may have started it, and will stop it when they end.
    if docker_answers; then
        flock --unlock 9
        return
    fi
    say "starting Docker until the tests end"
    local stop='service docker stop'
    if [[ -d /run/systemd/system ]]; then
        stop='systemctl stop docker.socket docker'
        systemctl is-active --quiet containerd || stop+=' containerd'
    fi
    # The explicit unlock is for daemons that inherit the lock's descriptor, such as a compiler cache.
    # shellcheck disable=SC2064
    trap "as_root $stop >&2 || true; flock --unlock 9" EXIT
    if as_root service docker start >&2 9<&-; then
        # Without systemd, that command returns before the daemon is ready.
        for _ in {1..30}; do
            docker_answers && return
            sleep 1
        done
    fi
    say "Docker did not start, so the tests that need it cannot run"
}

docker_answers() { as_root docker info >/dev/null 2>&1; }

# provide FOLDER INSTALLER SPEC...: fills a folder of the cache, unless it already holds these specs.
# The list of specs is written last, so an interrupted install is redone.
provide() {
    local folder=$RANKRUN_TESTS_CACHE/$1 installer=$2
    shift 2
    [[ -f $folder/.installed && $(<"$folder/.installed") == "$*" ]] && return
    say "installing $* in $folder"
    rm -rf "$folder"
    "$installer" "$folder" "$@"
    echo "$*" >"$folder/.installed"
}

from_pypi() {
    /usr/bin/python3 -m venv "$1" # Debian's Python, which the test hosts have too.
    "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

from_conda() {
    provide rattler from_pypi "$rattler"
    "$RANKRUN_TESTS_CACHE/rattler/bin/python" scripts/conda_env.py "$@"
}

# from_debian FOLDER ARCHITECTURE PACKAGE...: unpacks packages and all that they depend on. It needs no
# root, runs none of their scripts, and leaves this machine's packages and apt's lists as they are.
from_debian() {
    local state=$1/.apt deb
    local apt=(apt-get -qq -y -o "APT::Architecture=$2" -o "APT::Architectures=$2" -o "APT::Sandbox::User=$(id -un)"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state")
    mkdir -p "$state"/{lists,archives}/partial
    touch "$state/status"
    "${apt[@]}" update || true # As in scripts/install-packages.
    "${apt[@]}" --download-only --no-install-recommends install "${@:3}"
    # Debian has /bin, /lib and /sbin as links, and packages use both spellings.
    mkdir -p "$1"/usr/{bin,lib,lib64,sbin}
    ln -s usr/{bin,lib,lib64,sbin} "$1"
    for deb in "$state"/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$deb" | tar -C "$1" -x --keep-directory-symlink --no-same-owner --no-same-permissions
    done
    rm -rf "$state"
}

# provide_guest ARCHITECTURE DEBIAN_ARCHITECTURE QEMU [PACKAGE...]: the parts of the tests' virtual machine.
# None is installed: a kernel would change how this machine boots, and QEMU may conflict with the user's own.
provide_guest() {
    provide "qemu-$1" from_debian amd64 "$3"
    provide "kernel-$1" from_debian "$2" "linux-image-cloud-$2"
    provide "guest-$1" from_debian "$2" busybox-static mpich openmpi-bin elfutils "${@:4}"
}

# Leaves a Rust on PATH that is as new as Cargo.toml asks: the user's own, else conda-forge's in the
# cache. Debian's is too old.
install_rust() {
    local found
    found=$(cargo --version 2>/dev/null | cut -d' ' -f2) || true
    printf '%s\n' "$rust_version" "$found" | sort --check=quiet --version-sort && return
    install_packages python3-venv
    (
        lock libraries
        provide rust from_conda "rust >=$rust_version"
    )
    PATH=$RANKRUN_TESTS_CACHE/rust/bin:$PATH
}
