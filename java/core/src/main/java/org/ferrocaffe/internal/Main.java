package org.ferrocaffe.internal;

import java.util.concurrent.CompletableFuture;

/** The commands of the {@code ferrocaffe} binary, for {@code java -jar}. */
public final class Main {
    private Main() {}

    public static void main(String[] args) {
        Services services;
        try {
            Engine.leaveLogToCommands();
            services = Services.get();
        } catch (RuntimeException e) {
            System.err.println("ferrocaffe: " + e.getMessage());
            System.exit(1);
            return;
        }
        // The JVM owns the signals. Its shutdown waits here while `train` writes a snapshot.
        CompletableFuture<Void> ended = new CompletableFuture<>();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            if (services.interruptCommand()) {
                ended.join();
            }
        }));
        int status;
        try {
            status = services.runCommand(args);
        } finally {
            ended.complete(null);
        }
        System.exit(status);
    }
}
