# shellcheck shell=bash
# Makes the released library and command load on old systems. rust/cli/old_glibc.rs does the linking.

OLDEST_GLIBC=2.17

install_sysroot() { conda create "$1" --no-deps "sysroot_linux-64=$OLDEST_GLIBC"; }

# An empty FERROCAFFE_SYSROOT chooses this machine's glibc.
use_old_glibc() {
    local folder
    if [[ -v FERROCAFFE_SYSROOT ]]; then return; fi
    if has micromamba && folder=$(install_once "sysroot-$OLDEST_GLIBC" install_sysroot); then
        export FERROCAFFE_SYSROOT=$folder/x86_64-conda-linux-gnu/sysroot
    else
        export FERROCAFFE_SYSROOT=
        say "glibc $OLDEST_GLIBC is missing (micromamba would install it), so the release will need a glibc as new as this machine's"
    fi
}

# Prints each library and symbol version that a file needs and that a system of glibc 2.17's age may lack.
unportable_needs() {
    readelf --dynamic --version-info --wide "$1" | awk -v glibc="$OLDEST_GLIBC" '
        function rank(version, part) { split(version, part, "."); return part[1] * 1000 + part[2] }
        /\(NEEDED\)/ && $NF !~ /^\[(lib(c|m|dl|rt|util|pthread|gcc_s)|ld-linux-(x86-64|aarch64))\.so/ { print $NF }
        $2 == "Name:" {
            family = version = $3
            sub(/_[0-9.]+$/, "", family)
            sub(/.*_/, "", version)
            newest = family == "GLIBC" ? glibc : family == "GCC" ? "4.8" : ""
            if (newest == "" || rank(version) > rank(newest)) print $3
        }'
}

check_glibc() {
    local file needs
    for file in "$@"; do
        needs=$(unportable_needs "$file") || die "cannot inspect $file. That needs readelf, of Debian's binutils."
        [[ -z $needs ]] || die "$file needs more than glibc $OLDEST_GLIBC: ${needs//$'\n'/ }"
    done
}

check_portable() {
    if [[ -n $FERROCAFFE_SYSROOT ]]; then check_glibc "$TARGET"/release/{libferrocaffe_jni.so,ferrocaffe}; fi
}
