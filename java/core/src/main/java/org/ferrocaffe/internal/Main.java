package org.ferrocaffe.internal;

import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.ferrocaffe.NativeLibraryException;

/** The commands of the {@code ferrocaffe} binary, for {@code java -jar}. */
public final class Main {
    private Main() {}

    public static void main(String[] args) {
        List<String> words = Arrays.asList(args);
        // Flags may come before the command.
        boolean doctor = words.contains("doctor");
        int status = 1;
        try {
            Engine.leaveLogToCommands();
            Services services = Services.get();
            String[] rest = LayersFlag.apply(args);
            status = doctor ? runWithProbe(services, rest) : run(services, rest);
            if (status == 0 && words.stream().anyMatch(word -> word.matches("--?help"))) {
                System.out.printf(LayersFlag.HELP);
            }
        } catch (NativeLibraryException e) {
            if (doctor) {
                LoadFailure failure = new LoadFailure(e);
                System.out.println(words.contains("--json") || words.contains("-json") ? failure.toJson() : failure);
            } else {
                System.err.println("ferrocaffe: " + e.getMessage());
            }
        } catch (RuntimeException e) {
            System.err.println("ferrocaffe: " + e.getMessage());
        }
        System.exit(status);
    }

    private static int runWithProbe(Services services, String[] args) {
        try (ProbeLauncher probe = new ProbeLauncher()) {
            services.installProbe(probe.command(), probe.origin());
            return run(services, args);
        }
    }

    private static int run(Services services, String[] args) {
        // The JVM owns the signals. Its shutdown waits here while `train` writes a snapshot.
        CompletableFuture<Void> ended = new CompletableFuture<>();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            if (services.interruptCommand()) {
                ended.join();
            }
        }));
        try {
            return services.runCommand(args);
        } finally {
            ended.complete(null);
        }
    }
}
