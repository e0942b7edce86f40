package org.ferrocaffe.tests;

import static org.ferrocaffe.tests.PresetComparison.signature;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.lang.reflect.Member;
import java.lang.reflect.Modifier;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.ferrocaffe.tests.PresetComparison.Item;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestInstance;

/** Holds both layouts, and the guide's list of what is absent, to the real presets' JARs. */
@TestInstance(TestInstance.Lifecycle.PER_CLASS)
class JavaCppMembersTest {
    private static final String CORE = "Caffe FloatBlob FloatNet FloatLayer FloatSolver FloatSGDSolver "
        + "FloatMemoryDataLayer FloatDataTransformer";
    private static final String PROTOBUF = "google::protobuf";

    private final Map<String, PresetComparison> comparisons = new TreeMap<>();

    @BeforeAll
    void compare() throws Exception {
        for (String release : new String[] {"1.2", "1.4.4", "1.5.8"}) {
            comparisons.put(release, new PresetComparison(new Presets(release)));
        }
    }

    @AfterAll
    void closeTheJars() throws IOException {
        for (PresetComparison comparison : comparisons.values()) {
            comparison.close();
        }
    }

    @Test
    void theCoreClassesHaveNearlyAllTheirPublicMembers() {
        List<String> core = Arrays.asList(CORE.split(" "));
        comparisons.forEach((release, comparison) -> {
            List<Item> members = comparison.items.stream()
                .filter(item -> item.member != null && Modifier.isPublic(item.member.getModifiers()))
                .filter(item -> core.contains(PresetComparison.nameOf(item.type))).collect(Collectors.toList());
            List<Item> absent = members.stream().filter(item -> item.ours == null).collect(Collectors.toList());
            String report = release + " has " + members.size() + " core members, and we lack " + absent;
            assertEquals(core.size(), members.stream().map(item -> item.type).distinct().count(), report);
            assertTrue(absent.size() <= 0.03 * members.size(), report);
        });
    }

    private Stream<Item> shared() {
        return comparisons.values().stream().flatMap(each -> each.items.stream()).filter(item -> item.ours != null);
    }

    @Test
    void noSharedMemberHasAnotherSignature() {
        assertEquals(Collections.emptyList(), shared().filter(item -> item.member != null)
            .filter(item -> !signature(item.member).equals(signature((Member) item.ours)))
            .map(item -> item.member + " is " + item.ours).collect(Collectors.toList()));
    }

    @Test
    void ourClassesHaveThePresetsSuperclassesAndCanBeExtended() {
        shared().filter(item -> item.member == null).forEach(item -> {
            Class<?> own = (Class<?>) item.ours;
            assertFalse(Modifier.isFinal(own.getModifiers()), item.name);
            Class<?> parent = own.getSuperclass();
            parent = "Proxy".equals(parent.getSimpleName()) ? parent.getSuperclass() : parent;
            assertEquals(item.type.getSuperclass().getName(), parent.getName());
        });
    }

    @Test
    void theLayoutsAreAlikeAndAddNoClassThatCouldClashWithAProgramsOwn() {
        Set<String> presets = shared().map(item -> item.name).collect(Collectors.toSet());
        for (Class<?> legacy : comparisons.get("1.4.4").ourClass("org.bytedeco.javacpp.caffe").getClasses()) {
            String name = PresetComparison.nameOf(legacy);
            // The schema has the messages of Caffe's forks too.
            assertTrue(presets.contains(name) || "Message".equals(legacy.getSuperclass().getSimpleName()), name);
            if (!name.startsWith("presets.")) {
                assertEquals(outline(legacy), outline(comparisons.get("1.5.8").ourClass("org.bytedeco.caffe." + name)));
            }
        }
    }

    private static Set<String> outline(Class<?> type) {
        return PresetComparison.declared(type).map(member -> signature(member).replaceAll("[\\w.]+\\.(caffe\\$)?", "")
            .replaceAll("opencv_core\\$|presets\\.", "")).collect(Collectors.toCollection(TreeSet::new));
    }

    /**
     * Each name in the guide's table is a class, a member or a function, where * stands for anything. Together with
     * the rules before the table they must cover all that is absent, and each must be needed.
     */
    @Test
    void theGuideListsExactlyWhatIsAbsent() throws Exception {
        String guide = new String(Files.readAllBytes(Paths.get("docs/javacpp.md")), StandardCharsets.UTF_8);
        String table = guide.substring(guide.indexOf("\n|", guide.indexOf("## What is absent"))).split("\n\n")[0];
        Map<String, Pattern> listed = new TreeMap<>();
        for (Matcher name = Pattern.compile("`([^`]+)`").matcher(table); name.find(); ) {
            String pattern = Pattern.quote(name.group(1)).replace("*", "\\E[\\w]*\\Q");
            listed.put(name.group(1), Pattern.compile("(.*\\.)?" + pattern + "(\\..*|\\(.*)?"));
        }
        Set<String> unlisted = new TreeSet<>();
        Set<String> unused = new TreeSet<>(listed.keySet());
        Set<String> present = new TreeSet<>();
        for (PresetComparison comparison : comparisons.values()) {
            for (Item item : comparison.items) {
                if (item.ours == null && !isCoveredByARule(item, comparison)) {
                    List<String> names = matching(listed, item);
                    unused.removeAll(names);
                    if (names.isEmpty()) {
                        unlisted.add(item.toString());
                    }
                }
            }
        }
        // The enum constant has the name of an absent class.
        shared().filter(item -> !"DataParameter.LMDB".equals(item.name)).map(Item::toString).distinct()
            .filter(item -> !matching(listed, item).isEmpty()).forEach(present::add);
        assertEquals("unlisted [], needless [], listed but present []",
            "unlisted " + unlisted + ", needless " + unused + ", listed but present " + present);
    }

    private static List<String> matching(Map<String, Pattern> listed, Object item) {
        String text = item.toString();
        return listed.keySet().stream()
            .filter(name -> text.contains(name.split("\\*")[0]) && listed.get(name).matcher(text).matches())
            .collect(Collectors.toList());
    }

    private static boolean isCoveredByARule(Item item, PresetComparison comparison) throws Exception {
        if (item.name.matches(".*(Double|_double$).*") || PresetComparison.namespace(item).startsWith(PROTOBUF)) {
            return true;
        }
        if (item.member == null) {
            return false;
        }
        boolean isProtected = Modifier.isProtected(item.member.getModifiers());
        return isProtected && item.name.matches("\\w+(Layer|Solver)\\.(?!ApplyUpdate)\\w+")
            || PresetComparison.typesOf(item.member).filter(type -> !type.isPrimitive() && !type.isArray())
                .anyMatch(type -> comparison.ourClass(type.getName()) == null);
    }
}
