package org.ferrocaffe.android;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import android.graphics.Bitmap;
import com.android.tools.r8.ArchiveProgramResourceProvider;
import com.android.tools.r8.ClassFileConsumer;
import com.android.tools.r8.D8;
import com.android.tools.r8.D8Command;
import com.android.tools.r8.Diagnostic;
import com.android.tools.r8.DiagnosticsHandler;
import com.android.tools.r8.JdkClassFileProvider;
import com.android.tools.r8.OutputMode;
import com.android.tools.r8.R8;
import com.android.tools.r8.R8Command;
import com.android.tools.r8.origin.Origin;
import java.io.ByteArrayOutputStream;
import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.PrintStream;
import java.net.URISyntaxException;
import java.nio.charset.StandardCharsets;
import java.nio.file.FileSystem;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;
import java.util.zip.ZipFile;
import org.codehaus.mojo.animal_sniffer.ClassListBuilder;
import org.codehaus.mojo.animal_sniffer.SignatureChecker;
import org.codehaus.mojo.animal_sniffer.logging.Logger;
import org.codehaus.mojo.animal_sniffer.logging.PrintWriterLogger;
import org.ferrocaffe.Net;
import org.ferrocaffe.examples.PhotoNamer;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The AAR, with this machine's library in it, under the tools that build an app. */
class AarTest {
    private static final int API = 26;

    @TempDir
    static Path folder;

    private static Path classes;

    private final List<String> warnings = new ArrayList<>();
    private final DiagnosticsHandler noteWarnings = new DiagnosticsHandler() {
        @Override
        public void warning(Diagnostic warning) {
            warnings.add(warning.getDiagnosticMessage());
        }
    };

    @BeforeAll
    static void unpack() throws IOException {
        try (ZipFile aar = new ZipFile(System.getProperty("aar"))) {
            for (String name : Arrays.asList("AndroidManifest.xml", "R.txt", "META-INF/THIRD-PARTY-NOTICES.txt")) {
                assertNotNull(aar.getEntry(name), name);
            }
            classes = unpack(aar, "classes.jar", "classes.jar");
            unpack(aar, "proguard.txt", "proguard.txt");
            unpack(aar, "jni/arm64-v8a/libferrocaffe_jni.so", System.mapLibraryName("ferrocaffe_jni"));
        }
    }

    private static Path unpack(ZipFile aar, String entry, String name) throws IOException {
        try (InputStream contents = aar.getInputStream(aar.getEntry(entry))) {
            Files.copy(contents, folder.resolve(name));
        }
        return folder.resolve(name);
    }

    private static Path locationOf(Class<?> type) throws URISyntaxException {
        return Paths.get(type.getProtectionDomain().getCodeSource().getLocation().toURI());
    }

    /** Returns what Animal Sniffer finds that API 26 lacks. */
    private static String sniff(Path... jars) throws IOException {
        ByteArrayOutputStream findings = new ByteArrayOutputStream();
        Logger logger = new PrintWriterLogger(new PrintStream(findings, true));
        ClassListBuilder own = new ClassListBuilder(logger);
        for (Path jar : jars) {
            own.process(jar.toFile());
        }
        try (InputStream signature = Files.newInputStream(Paths.get(System.getProperty("signature")))) {
            SignatureChecker checker = new SignatureChecker(signature, own.getPackages(), logger);
            checker.setSourcePath(Collections.emptyList());
            for (Path jar : jars) {
                checker.process(jar.toFile());
            }
            return checker.isSignatureBroken() ? "broken: " + findings : "";
        }
    }

    @Test
    void theClassesAndTheExampleUseOnlyApi26() throws Exception {
        assertEquals("", sniff(classes, locationOf(PhotoNamer.class)));
        assertTrue(sniff(locationOf(Net.class)).contains("java.awt"), "the check must object to the core JAR");
    }

    /** Animal Sniffer reads only the code, not the signatures. */
    @Test
    void noClassNamesJavaAwt() throws IOException {
        try (FileSystem jar = FileSystems.newFileSystem(classes, (ClassLoader) null);
            Stream<Path> files = Files.walk(jar.getPath("/"))) {
            assertTrue(Files.exists(jar.getPath("org/ferrocaffe/Classifier.class")));
            for (Path file : files.filter(Files::isRegularFile).toArray(Path[]::new)) {
                String bytes = new String(Files.readAllBytes(file), StandardCharsets.ISO_8859_1);
                assertFalse(bytes.contains("java/awt"), file.toString());
            }
        }
    }

    @Test
    void d8TakesThemWithoutAWarning() throws Exception {
        Path dex = Files.createDirectory(folder.resolve("dex"));
        D8.run(D8Command.builder(noteWarnings).setMinApiLevel(API)
            .addProgramFiles(classes, locationOf(PhotoNamer.class))
            .addLibraryResourceProvider(JdkClassFileProvider.fromSystemJdk())
            .addLibraryFiles(Paths.get(System.getProperty("android.api")))
            .setOutput(dex, OutputMode.DexIndexed).build());
        assertEquals(Collections.emptyList(), warnings);
        assertTrue(Files.size(dex.resolve("classes.dex")) > 0);
    }

    /** Shrinks and obfuscates {@link App} with the AAR's rules, into classes for a JVM. */
    private Path shrinkApp() throws Exception {
        Path app = folder.resolve("app.jar");
        R8Command.Builder command = R8Command.builder(noteWarnings).addProgramFiles(classes)
            .addProgramResourceProvider(ArchiveProgramResourceProvider.fromArchive(locationOf(PhotoNamer.class)))
            .addLibraryResourceProvider(JdkClassFileProvider.fromSystemJdk())
            .addLibraryFiles(Paths.get(System.getProperty("android.api")))
            .addProguardConfigurationFiles(folder.resolve("proguard.txt"))
            .addProguardConfiguration(
                Arrays.asList("-keep class " + App.class.getName() + " { public static void main(...); }"),
                Origin.root())
            .setProgramConsumer(new ClassFileConsumer.ArchiveConsumer(app, true));
        try (Stream<Path> files = Files.walk(locationOf(App.class))) {
            files.filter(file -> file.getFileName().toString().startsWith("App")).forEach(command::addProgramFiles);
        }
        R8.run(command.build());
        assertEquals(Collections.emptyList(), warnings);
        return app;
    }

    private static String run(Path app, Path libraries, Path cache, int status) throws Exception {
        File log = folder.resolve("log").toFile();
        Process process = new ProcessBuilder(Paths.get(System.getProperty("java.home"), "bin", "java").toString(),
            "--limit-modules", "java.logging", "-Xcheck:jni", "-Djava.library.path=" + libraries,
            "-Djava.io.tmpdir=" + cache, "-cp", app + File.pathSeparator + locationOf(Bitmap.class),
            App.class.getName(), folder.resolve("assets").toString())
            .redirectErrorStream(true).redirectOutput(log).start();
        try {
            assertTrue(process.waitFor(10, TimeUnit.MINUTES));
        } finally {
            process.destroyForcibly();
        }
        String output = new String(Files.readAllBytes(log.toPath()), StandardCharsets.UTF_8);
        assertEquals(status, process.exitValue(), output);
        return output;
    }

    @Test
    void anAppThatR8ShrankRunsWithoutTheDesktopModule() throws Exception {
        Path app = shrinkApp();
        App.writeAssets(folder.resolve("assets"));
        Path cache = Files.createDirectory(folder.resolve("cache"));
        String output = run(app, folder, cache, 0);
        for (String line : Arrays.asList("red 100%\nblue 0%\ngreen 0%", "cache " + cache.resolve("ferrocaffe"),
            "caught org.ferrocaffe.DefinitionException", "log org.ferrocaffe Iteration 0", "listener 7.0")) {
            assertTrue(output.contains(line), "'" + line + "' is not in: " + output);
        }
        assertArrayEquals(new String[0], cache.toFile().list((parent, name) -> !"ferrocaffe".equals(name)));

        String withoutLibrary = run(app, cache, cache, 1);
        assertTrue(withoutLibrary.contains("ferrocaffe-android, for arm64-v8a"), withoutLibrary);
    }
}
