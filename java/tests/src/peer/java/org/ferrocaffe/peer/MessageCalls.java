package org.ferrocaffe.peer;

import org.bytedeco.caffe.LayerParameter;
import org.bytedeco.caffe.Message;
import org.bytedeco.caffe.ParamSpec;
import org.bytedeco.caffe.PoolingParameter;
import org.bytedeco.caffe.StringVector;
import org.bytedeco.caffe.global.caffe;
import org.bytedeco.javacpp.BytePointer;

/** Messages, enums and containers. */
final class MessageCalls {
    private MessageCalls() {}

    static void run() {
        LayerParameter[] layers = {new LayerParameter(), LayerParameter.default_instance().New()};
        StringVector words = new StringVector("a", "b");
        for (int call = 0; call < 30; call++) {
            int which = Calls.RANDOM.nextInt(2);
            int kind = Calls.RANDOM.nextInt(9);
            change(kind, layers[which], layers[1 - which]);
            LayerParameter layer = layers[which];
            Calls.print("message call " + kind, Calls.text(layer.ShortDebugString()), layer.ByteSize(),
                layer.ByteSizeLong(), layer.IsInitialized(), Calls.text(layer.InitializationErrorString()));

            StringVector.Iterator at = words.begin();
            for (int steps = Calls.RANDOM.nextInt((int) words.size()); steps > 0; steps--) {
                at.increment();
            }
            boolean erases = words.size() > 1 && Calls.RANDOM.nextBoolean();
            at = erases ? words.erase(at) : words.insert(at, new BytePointer("word" + call));
            Calls.print("vector", Calls.texts(new StringVector().put(words)), at.equals(words.end()));
        }
        int number = Calls.between(-1, 3);
        int[] parsed = {-1};
        String name = Calls.text(caffe.PoolingParameter_PoolMethod_Name(number));
        Calls.print("enum", name, PoolingParameter.PoolMethod_IsValid(number), PoolingParameter.PoolMethod_MAX(),
            PoolingParameter.PoolMethod_Parse(name, parsed), parsed, caffe.Phase_ARRAYSIZE(), ParamSpec.PERMISSIVE(),
            LayerParameter.kHdf5DataParamFieldNumber());
    }

    private static void change(int kind, LayerParameter layer, LayerParameter other) {
        String word = "w" + Calls.RANDOM.nextInt(100);
        switch (kind) {
            case 0:
                layer.set_name(word + "\0 is cut");
                break;
            case 1:
                layer.add_bottom(word, 2);
                layer.set_type(new BytePointer(word + "\0kept"));
                break;
            case 2:
                layer.add_param().set_lr_mult(Calls.between(0, 8) / 4f);
                layer.mutable_pooling_param().set_pool(Calls.between(0, 2));
                break;
            case 3:
                layer.MergeFrom((Message) other);
                break;
            case 4:
                layer.put(other);
                break;
            case 5:
                layer.Swap(other);
                break;
            case 6:
                layer.set_name(new BytePointer(word), 2);
                break;
            case 7:
                other.add_top(word);
                BytePointer wire = other.SerializePartialAsString();
                Calls.print("wire", wire.getStringBytes(), layer.ParsePartialFromString(wire));
                break;
            default:
                layer.Clear();
        }
    }
}
