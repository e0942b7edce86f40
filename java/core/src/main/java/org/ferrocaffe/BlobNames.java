package org.ferrocaffe;

import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;

/** The names of a model's inputs and outputs, against which a call's arguments are checked. */
final class BlobNames {
    private final List<String> inputs;
    private final List<String> outputs;

    BlobNames(Model model) {
        inputs = model.inputNames();
        outputs = model.outputNames();
    }

    /** Names the input of a model that has one input and one output. */
    Map<String, Tensor> onlyInput(Tensor input) {
        if (inputs.size() != 1 || outputs.size() != 1) {
            throw new IllegalArgumentException("the model has the inputs " + inputs + " and the outputs " + outputs
                + ", so they must be named: use predict(Map, String...)");
        }
        return Collections.singletonMap(inputs.get(0), input);
    }

    Tensor onlyOutput(Map<String, Tensor> results) {
        return results.get(outputs.get(0));
    }

    /** None stands for the model's outputs. */
    List<String> outputs(String... wanted) {
        return wanted.length == 0 ? outputs : Arrays.asList(wanted.clone());
    }

    Tensor[] inOrder(Map<String, Tensor> given) {
        if (given.size() != inputs.size() || !given.keySet().containsAll(inputs)) {
            throw new IllegalArgumentException("the model's inputs are " + inputs + ", not " + given.keySet());
        }
        Tensor[] tensors = new Tensor[inputs.size()];
        for (int input = 0; input < tensors.length; input++) {
            tensors[input] = given.get(inputs.get(input));
            if (tensors[input] == null) {
                throw new IllegalArgumentException("null was given for the input '" + inputs.get(input) + "'");
            }
        }
        return tensors;
    }
}
