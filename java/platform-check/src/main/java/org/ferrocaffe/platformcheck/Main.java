package org.ferrocaffe.platformcheck;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;
import java.util.stream.Stream;

/** Tries the core JAR on the JVM that runs it, and ends with the totals that {@code ./run} adds up. */
public final class Main {
    /** Latin with accents, Cyrillic, Chinese, and a character beyond 16 bits: no code page has them all. */
    static final String AWKWARD_NAME = "my mod\u00e8ls \u0441\u0435\u0442\u044c \u6a21\u578b \ud83e\udd80";

    private static final List<String> PARTS = Arrays.asList("training", "files", "models", "loader");

    private final Path scratch = Files.createTempDirectory("platform-check");
    private int passed;
    private int failed;
    private int skipped;

    private Main() throws IOException {}

    /** One check, with an empty folder of its own. */
    private interface Check {
        void run(Path folder) throws Exception;
    }

    /** Runs the parts that are named, or all. */
    public static void main(String[] args) throws IOException {
        if (args.length < 2 || !PARTS.containsAll(Arrays.asList(args).subList(2, args.length))) {
            System.err.println("usage: Main CHECKOUT SHARED_FOLDER [PART...], with the parts " + PARTS);
            System.exit(2);
        }
        Main checks = new Main();
        for (String part : args.length == 2 ? PARTS : Arrays.asList(args).subList(2, args.length)) {
            checks.runPart(part, new LeNet(Paths.get(args[0])), Paths.get(args[1], "pretrained"));
        }
        try (Stream<Path> files = Files.walk(checks.scratch)) {
            files.sorted(Comparator.reverseOrder()).forEach(file -> file.toFile().delete());
        }
        System.out.println(
            "JUnit: " + checks.passed + " passed, " + checks.failed + " failed, " + checks.skipped + " skipped");
        System.exit(checks.failed == 0 ? 0 : 1);
    }

    private void runPart(String part, LeNet lenet, Path pretrained) {
        switch (part) {
            case "training":
                run("LeNet learns", lenet::learns);
                break;
            case "files":
                run("a snapshot resumes", folder -> lenet.resumes(Files.createDirectory(folder.resolve(AWKWARD_NAME))));
                break;
            case "models":
                for (String model : TrainedModel.NAMES) {
                    if (Files.isDirectory(pretrained) || "true".equals(System.getenv("CI"))) {
                        run(model, folder -> TrainedModel.givesItsStoredOutputs(pretrained.resolve(model)));
                    } else {
                        skip(model, pretrained + " is missing");
                    }
                }
                break;
            default:
                run("two class loaders", folder -> Loading.inTwoClassLoaders());
                run("no copies pile up", Loading::leavesNoPile);
                run("unpacking in a folder of other scripts", Loading::inAnAwkwardFolder);
                if (Loading.LAUNCHER.isEmpty()) {
                    run("the doctor", folder -> Loading.forTheDoctor());
                } else {
                    skip("the doctor", "it starts Java without the launcher");
                }
                break;
        }
    }

    private void run(String name, Check check) {
        try {
            check.run(Files.createTempDirectory(scratch, null));
            System.out.println("ok " + name);
            passed++;
        } catch (Exception | AssertionError | LinkageError e) {
            System.out.println("FAILED " + name);
            e.printStackTrace(System.out);
            failed++;
        }
    }

    private void skip(String name, String reason) {
        System.out.println("skipped " + name + ": " + reason);
        skipped++;
    }

    static void require(boolean holds, String failure) {
        if (!holds) {
            throw new AssertionError(failure);
        }
    }
}
