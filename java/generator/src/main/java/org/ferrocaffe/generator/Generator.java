package org.ferrocaffe.generator;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/**
 * Writes one module's generated sources: {@code Generator schema|legacy|modern caffe.proto API_FOLDER OUTPUT}.
 * It also reads the forks.proto beside that schema.
 *
 * <p>The API folder describes the classes once, as ordinary Java in the 1.5 layout. The generator adds messages,
 * enums, the classes of templates and pointer overloads, and lays the result out either way.
 */
public final class Generator {
    private static final String MODERN_PACKAGE = "org.bytedeco.caffe";
    private static final String GLOBAL = MODERN_PACKAGE + ".global.caffe";
    private static final String LEGACY_PACKAGE = "org.bytedeco.javacpp";

    private final Path output;

    private Generator(Path output) {
        this.output = output;
    }

    public static void main(String[] args) throws IOException {
        Path schemaFile = Paths.get(args[1]);
        Schema schema = Schema.parse(read(schemaFile) + read(schemaFile.resolveSibling("forks.proto")));
        Path api = Paths.get(args[2]);
        Generator generator = new Generator(Paths.get(args[3]));
        switch (args[0]) {
            case "schema":
                generator.write("org.ferrocaffe.javacpp.internal", SchemaTable.source(schema));
                break;
            case "legacy":
                generator.writeLegacy(presets(api), global(schema, api), classes(schema, api));
                break;
            case "modern":
                generator.writeModern(presets(api), global(schema, api), classes(schema, api));
                break;
            default:
                throw new IllegalArgumentException("unknown target " + args[0]);
        }
    }

    private static Source presets(Path api) throws IOException {
        return Source.parse(read(api.resolve("org/bytedeco/caffe/presets/caffe.java")));
    }

    private static List<Source> expand(Path api, String template, String table) throws IOException {
        return Templates.expand(read(api.resolve(template + ".template")), read(api.resolve(table + ".tsv")));
    }

    private static Source global(Schema schema, Path api) throws IOException {
        Source functions = Source.parse(read(api.resolve("org/bytedeco/caffe/global/caffe.java")));
        Source global = Overloads.addTo(functions).withMembersOf(Enums.global(schema));
        for (Source math : expand(api, "Math", "arrays")) {
            global = global.withMembersOf(math);
        }
        return global;
    }

    private static List<Source> classes(Schema schema, Path api) throws IOException {
        List<Source> classes = new ArrayList<>();
        try (Stream<Path> files = Files.list(api.resolve("org/bytedeco/caffe"))) {
            for (Path file : files.filter(Files::isRegularFile).sorted().collect(Collectors.toList())) {
                classes.add(Source.parse(read(file)));
            }
        }
        classes.addAll(expand(api, "Vector", "vectors"));
        classes.addAll(expand(api, "Solver", "solvers"));
        classes.addAll(expand(api, "Layer", "layers"));
        classes.addAll(expand(api, "Filler", "fillers"));
        schema.messages.forEach(message -> classes.add(Messages.source(schema, message)));
        return classes.stream().map(Overloads::addTo).collect(Collectors.toList());
    }

    private void writeModern(Source presets, Source global, List<Source> classes) throws IOException {
        write(MODERN_PACKAGE + ".presets", presets);
        write(MODERN_PACKAGE + ".global", global);
        for (Source source : classes) {
            // Lets Loader.load succeed on any class, as it does on the nested ones of the legacy layout.
            String annotation = "@org.bytedeco.javacpp.annotation.Properties(inherit = " + GLOBAL + ".class)\n";
            String text = source.text.replaceFirst("(?m)^public ", annotation + "public ");
            write(MODERN_PACKAGE, new Source(source.name, source.imports, text));
        }
    }

    private void writeLegacy(Source presets, Source global, List<Source> classes) throws IOException {
        Set<String> imports = new TreeSet<>(global.imports);
        StringBuilder nested = new StringBuilder();
        for (Source source : classes) {
            imports.addAll(source.imports);
            String member = source.text.replaceFirst("(?m)^(public |(?=final ))", "$1static ");
            nested.append('\n').append(member.replaceAll("(?m)^(?=.)", "    "));
        }
        Set<String> legacyImports = imports.stream().map(Generator::inLegacyLayout)
            .filter(name -> !name.startsWith(MODERN_PACKAGE + ".")).collect(Collectors.toSet());
        write(LEGACY_PACKAGE + ".presets", presets);
        write(LEGACY_PACKAGE,
            new Source(global.name, legacyImports, inLegacyLayout(global.text)).withMembers(nested.toString()));
    }

    /** Renames what is not nested in {@code caffe} there. */
    private static String inLegacyLayout(String text) {
        return text.replace(MODERN_PACKAGE + ".presets.", LEGACY_PACKAGE + ".presets.")
            .replace("org.bytedeco.opencv.", LEGACY_PACKAGE + ".");
    }

    private void write(String packageName, Source source) throws IOException {
        StringBuilder text = new StringBuilder("// Generated from java/javacpp-api and caffe.proto. Do not edit.\n");
        text.append("package ").append(packageName).append(";\n\n");
        source.imports.forEach(name -> text.append("import ").append(name).append(";\n"));
        text.append('\n').append(source.text);
        Path folder = Files.createDirectories(output.resolve(packageName.replace('.', '/')));
        Files.write(folder.resolve(source.name + ".java"), text.toString().getBytes(StandardCharsets.UTF_8));
    }

    private static String read(Path file) throws IOException {
        return new String(Files.readAllBytes(file), StandardCharsets.UTF_8);
    }
}
