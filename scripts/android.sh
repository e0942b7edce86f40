# shellcheck shell=bash
# Links and checks the library for Android: with the NDK that ANDROID_NDK_HOME names, or else against stubs.

ANDROID_API=26
ANDROID_PAGE_BYTES=16384
ANDROID_LIBRARY=build/natives/android-aarch64/libferrocaffe_jni.so
BIONIC_SYMBOLS=scripts/bionic-symbols.txt

# Prints, one on each line, the symbols of the library whose name matches a pattern.
bionic_symbols() { awk -v library="^$1:\$" '$1 ~ library { for (i = 2; i <= NF; i++) print $i }' "$BIONIC_SYMBOLS"; }

# Makes what the NDK would give: libraries that only name bionic's symbols, and LLVM's unwinder from Zig's sources.
make_android_stubs() {
    local zig library source unwinder
    zig=$(zig_tools) && zig=$(realpath "$zig/bin/zig") && mkdir -p "$1" || return
    printf '#!/bin/bash\nexec %q ld.lld -L %q "$@"\n' "$zig" "$1" >"$1/ld.lld" && chmod +x "$1/ld.lld" || return
    for library in libc libm libdl liblog; do
        bionic_symbols "$library" | sed 's/.*/.globl &; &: ret/' >"$1/$library.s" &&
            "$zig" clang --target=aarch64-linux-android -c "$1/$library.s" -o "$1/$library.o" &&
            "$1/ld.lld" -shared -soname "$library.so" "$1/$library.o" -o "$1/$library.so" &&
            rm "$1/$library".[so] || return
    done
    # For what it uses, musl's headers differ from bionic's only in the name of errno. Android reserves x18.
    unwinder=${zig%/*}/lib/libunwind
    for source in libunwind.cpp UnwindLevel1.c UnwindLevel1-gcc-ext.c UnwindRegistersRestore.S UnwindRegistersSave.S; do
        "$zig" cc -target aarch64-linux-musl -mcpu=generic+reserve_x18 -O2 -g0 -fPIC -funwind-tables -fno-exceptions \
            -fno-rtti -fvisibility=hidden -DNDEBUG -D_LIBUNWIND_IS_NATIVE_ONLY -D_LIBUNWIND_HIDE_SYMBOLS \
            -D__errno_location=__errno -I "$unwinder/include" -c "$unwinder/src/$source" -o "$1/$source.o" || return
    done
    "$zig" ar rcs "$1/libunwind.a" "$1"/*.o && rm "$1"/*.o
}

# build_android dev|release
build_android() {
    local linker stubs folder=${1/dev/debug} flags=() word features
    if [[ -n ${ANDROID_NDK_HOME:-} ]]; then
        linker=$ANDROID_NDK_HOME/toolchains/llvm/prebuilt/linux-x86_64/bin/aarch64-linux-android$ANDROID_API-clang
        [[ -x $linker ]] || die "ANDROID_NDK_HOME names no NDK for Linux with API $ANDROID_API: $linker is missing."
        flags+=("-Clink-arg=-Wl,-soname=${ANDROID_LIBRARY##*/},--no-undefined")
    else
        say "ANDROID_NDK_HOME is not set, so Android's library is linked against stubs. Link a release with the NDK"
        stubs=$(realpath --canonicalize-missing "$TARGET/android-stubs")
        make_android_stubs "$stubs" || die "Android's stubs cannot be built."
        linker=$stubs/ld.lld
        flags+=("-Clink-arg=-soname=${ANDROID_LIBRARY##*/}" -Clink-arg=--no-undefined)
    fi
    for word in max-page-size common-page-size; do flags+=("-Clink-arg=-z" "-Clink-arg=$word=$ANDROID_PAGE_BYTES"); done
    read -ra features < <(features_of android-aarch64)
    CARGO_TARGET_AARCH64_LINUX_ANDROID_LINKER=$linker cross_cargo android-aarch64 rustc --profile "$1" \
        --quiet --package ferrocaffe-jni --lib "${features[@]}" -- "${flags[@]}" || return
    install -D "$TARGET/${TRIPLES[android-aarch64]}/$folder/libferrocaffe_jni.so" "$ANDROID_LIBRARY"
}

# Prints each thing in a library that would keep Android from loading it.
android_obstacles() {
    readelf --program-headers --dynamic --dyn-syms --wide "$1" |
        awk -v api="$ANDROID_API" -v page="$ANDROID_PAGE_BYTES" -v symbols="$(bionic_symbols '.*' | xargs)" '
            function hex(text, i, value) {
                for (i = 3; i <= length(text); i++) value = 16 * value + index("123456789abcdef", substr(text, i, 1))
                return value
            }
            BEGIN { for (i = split(symbols, names); i > 0; i--) known[names[i]] = 1 }
            $1 == "LOAD" && hex($NF) < page { print "a segment is aligned to " hex($NF) " bytes, not " page }
            $1 == "GNU_RELRO" && (hex($3) + hex($6)) % page { print "its read-only data ends within a page" }
            $1 == "TLS" { print "it has ELF thread-local storage, which came with API 29" }
            /\((TEXTREL|RELR)\)/ { print "it has " $2 " relocations" }
            /\(NEEDED\)/ && $NF !~ /^\[lib(c|m|dl|log)\.so\]$/ { print "it needs " $NF }
            /\(NEEDED\)/ && $NF == "[libc.so]" { has_libc = 1 }
            $7 == "UND" && $5 == "GLOBAL" {
                sub(/@.*/, "", $8)
                if (!($8 in known)) print "it imports " $8 ", which is not listed for API " api
            }
            $7 != "UND" && $8 ~ /^Java_org_ferrocaffe_internal_Engine_version/ { has_jni = 1 }
            END {
                if (!has_libc) print "it does not ask for libc.so"
                if (!has_jni) print "it lacks the JNI methods"
            }'
}

check_android() {
    local obstacles
    [[ -f $ANDROID_LIBRARY ]] || die "$ANDROID_LIBRARY has not been built."
    obstacles=$(android_obstacles "$ANDROID_LIBRARY") || return
    if [[ -n $obstacles ]]; then
        printf '%s would not load on Android:\n%s\n' "$ANDROID_LIBRARY" "$obstacles" >&2
        return 1
    fi
}
