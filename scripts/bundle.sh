# shellcheck shell=bash
# ./run bundle: one archive that runs the tests and benchmarks on a host with no Java, Rust or network.

BUNDLE_NAME=ferrocaffe-bundle
STAGE=build/bundle/$BUNDLE_NAME
BUNDLE_LIMIT_MIB=45

stage_runtime() {
    local modules="java.base java.compiler java.logging java.management jdk.unsupported jdk.zipfs"
    if grep --quiet --no-messages "MODULES=\"$modules\"" "$STAGE/jre/release"; then return; fi
    rm -rf "$STAGE/jre"
    jlink --add-modules "${modules// /,}" \
        --strip-java-debug-attributes --no-header-files --no-man-pages --output "$STAGE/jre" ||
        die "jlink cannot make a Java runtime from this JDK. It needs the JDK's jmods."
    strip --strip-unneeded "$STAGE"/jre/lib/server/libjvm.so
}

# Copies the test executables of the backends, the commands and the end-to-end suite, named after their targets.
stage_rust_tests() {
    local executables executable name
    executables=$(cargo test --release --no-run --package ferrocaffe-tests --package ferrocaffe-cuda \
        --package ferrocaffe-cpu --package ferrocaffe-opencl --package ferrocaffe-cli \
        --message-format json-render-diagnostics |
        sed -En 's/.*"profile":\{[^}]*"test":true\}.*"executable":"([^"]+)".*/\1/p')
    mkdir "$STAGE/rust-tests"
    while read -r executable; do
        name=$(basename "$executable")
        [[ -e $STAGE/rust-tests/${name%-*} ]] || name=${name%-*}
        strip -o "$STAGE/rust-tests/$name" "$executable"
    done <<<"$executables"
}

# Prints the path of a copy of a released JAR with its entries stored, which xz packs to a quarter of the original.
uncompressed() {
    local copy=build/bundle/stored/${1##*/}
    mkdir -p "${copy%/*}"
    [[ -e $copy ]] || python3 - "$1" "$copy.part" <<'END'
import sys, zipfile
with zipfile.ZipFile(sys.argv[1]) as source, zipfile.ZipFile(sys.argv[2], "w") as copy:
    for entry in source.infolist():
        copy.writestr(entry, source.read(entry), zipfile.ZIP_STORED)
END
    [[ -e $copy ]] || mv "$copy.part" "$copy"
    echo "$copy"
}

# Whatever changes from build to build is kept apart from what does not, since only the latter is packed once.
stage_files() {
    local jar
    mkdir -p "$STAGE"/{bin,lib,third-party,bench,examples,tests,scripts}
    for jar in build/dist/lib/*.jar build/jars/*/*.jar; do
        case $(basename "$jar") in
        ferrocaffe-*) cp "$jar" "$STAGE/lib" ;;
        *) cp "$(uncompressed "$jar")" "$STAGE/third-party" ;;
        esac
    done
    strip -o "$STAGE/bin/ferrocaffe" build/dist/bin/ferrocaffe
    cp -r bench/*.py bench/nets "$STAGE/bench"
    cp -r examples/models "$STAGE/examples"
    cp -r tests/data "$STAGE/tests"
    cp scripts/common.sh "$STAGE/scripts"
    cp -r build/dist/licenses "$STAGE"
    install scripts/bundle-run.sh "$STAGE/run"
}

# Prints a tar fragment: without the two closing blocks, so that fragments can be joined.
tar_fragment() {
    tar --create --directory "$STAGE/.." --blocking-factor 1 --sort name --mtime 2020-01-01 \
        --owner 0 --group 0 --numeric-owner "${@/#/$BUNDLE_NAME/}" | head --bytes -1024
}

# Prints a well-compressed fragment, from the cache unless its files have changed.
cached_fragment() {
    local cache=build/bundle/cache/$1 file
    file=$cache/$(tar_fragment "$1" | cksum | tr ' ' -).xz
    if [[ ! -e $file ]]; then
        rm -rf "$cache"
        mkdir -p "$cache"
        tar_fragment "$1" | xz --threads 0 -6 >"$file.part"
        mv "$file.part" "$file"
    fi
    cat "$file"
}

build_bundle() {
    local archive=build/$BUNDLE_NAME.tar.xz part size
    { has xz && has python3; } || die "the bundle needs xz (Debian's xz-utils) and python3"
    # A bundle is rebuilt often, so Gradle stays warm; it stops itself after ten idle minutes.
    # shellcheck disable=SC2034 # run_gradle reads it.
    gradle_flags=(--daemon)
    use_old_glibc
    # Built with the test package, the dependencies get the same features as in the tests, and compile once.
    cargo build --release --workspace
    build_dist "-PnativeLibrary=$(realpath "$TARGET")/release/libferrocaffe_jni.so" programs scalaPrograms testSuite

    mkdir -p "$STAGE"
    find "$STAGE" -mindepth 1 -maxdepth 1 ! -name jre -exec rm -rf {} +
    stage_runtime
    stage_rust_tests
    stage_files

    say "Packing"
    {
        for part in jre third-party tests; do cached_fragment "$part"; done
        # The executables share most of their code, which a large dictionary stores once.
        { tar_fragment run licenses scripts bench examples lib bin rust-tests && head --bytes 1024 /dev/zero; } |
            xz --threads 1 --x86 --lzma2=preset=1,dict=64MiB
    } >"$archive.part"
    mv "$archive.part" "$archive"

    size=$(du --apparent-size --block-size 1M "$archive" | cut -f 1)
    ((size <= BUNDLE_LIMIT_MIB)) || die "$archive has $size MiB, over the limit of $BUNDLE_LIMIT_MIB"
    echo "$archive: $size MiB. Unpack it with 'tar xf', then call $BUNDLE_NAME/run."
}
