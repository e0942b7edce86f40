package org.ferrocaffe.spark;

import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.function.Function;
import org.apache.commons.lang3.reflect.ConstructorUtils;
import org.apache.commons.lang3.reflect.MethodUtils;
import org.apache.spark.sql.catalyst.expressions.Alias;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.AttributeReference;
import org.apache.spark.sql.catalyst.expressions.CreateNamedStruct;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.GetStructField;
import org.apache.spark.sql.catalyst.expressions.Literal;
import org.apache.spark.sql.catalyst.expressions.NamedExpression;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.plans.logical.Project;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DataTypes;
import org.apache.spark.sql.types.Metadata;
import scala.Function1;
import scala.Option;
import scala.collection.JavaConverters;
import scala.collection.immutable.$colon$colon;
import scala.collection.immutable.Nil$;
import scala.runtime.AbstractFunction1;

/** Spark's plans from Java. {@code Seq} is another class in each Scala, so what takes or gives one goes by name. */
final class Catalyst {
    private Catalyst() {}

    /** It is a {@code Seq} in both. */
    @SuppressWarnings("unchecked")
    static <T> scala.collection.immutable.List<T> seq(List<? extends T> items) {
        scala.collection.immutable.List<T> all = (scala.collection.immutable.List<T>) (Object) Nil$.MODULE$;
        for (int index = items.size() - 1; index >= 0; index--) {
            all = new $colon$colon<>(items.get(index), all);
        }
        return all;
    }

    @SuppressWarnings("unchecked")
    static <T> List<T> list(Object seq) {
        List<T> items = new ArrayList<>();
        JavaConverters.asJavaIterator(((scala.collection.Iterable<T>) seq).iterator()).forEachRemaining(items::add);
        return items;
    }

    static <T, R> Function1<T, R> function(Function<T, R> function) {
        return new AbstractFunction1<T, R>() {
            @Override
            public R apply(T argument) {
                return function.apply(argument);
            }
        };
    }

    /** Further parameters get their defaults, as in Scala. */
    static Object call(Object target, String method, Object... given) {
        return reflect(() -> {
            List<Object> arguments = new ArrayList<>(Arrays.asList(given));
            Method next;
            while ((next = MethodUtils.getAccessibleMethod(target.getClass(),
                method + "$default$" + (arguments.size() + 1))) != null) {
                arguments.add(next.invoke(target));
            }
            return MethodUtils.invokeMethod(target, method, arguments.toArray());
        });
    }

    private static <T> T make(Class<T> type, Object... arguments) {
        return reflect(() -> ConstructorUtils.invokeConstructor(type, arguments));
    }

    private static <T> T reflect(Callable<T> call) {
        try {
            return call.call();
        } catch (InvocationTargetException e) {
            throw Background.<RuntimeException>undeclared(e.getCause());
        } catch (Exception e) {
            throw new UnsupportedOperationException("this version of Spark is not supported: " + e, e);
        }
    }

    static List<Attribute> output(LogicalPlan plan) {
        return list(call(plan, "output"));
    }

    static <T> List<T> children(Object node) {
        return list(call(node, "children"));
    }

    static Project project(List<? extends Expression> columns, LogicalPlan child) {
        return make(Project.class, seq(columns), child);
    }

    static Attribute attribute(String name, DataType type) {
        return make(AttributeReference.class, name, type, false, Metadata.empty(), NamedExpression.newExprId(),
            Nil$.MODULE$);
    }

    /** What reads the attribute then gets this value. */
    static Alias alias(Expression value, Attribute as) {
        return make(Alias.class, value, as.name(), as.exprId(), Nil$.MODULE$, Option.apply(as.metadata()),
            Nil$.MODULE$);
    }

    static Expression field(Expression struct, int index) {
        return new GetStructField(struct, index, Option.empty());
    }

    /** Its fields are named by their positions. */
    static Expression struct(List<? extends Expression> values) {
        List<String> names = new ArrayList<>();
        values.forEach(value -> names.add("_" + names.size()));
        return struct(names, values);
    }

    static Expression struct(List<String> names, List<? extends Expression> values) {
        List<Expression> pairs = new ArrayList<>();
        for (int index = 0; index < values.size(); index++) {
            pairs.add(Literal.create(names.get(index), DataTypes.StringType));
            pairs.add(values.get(index));
        }
        return make(CreateNamedStruct.class, seq(pairs));
    }
}
