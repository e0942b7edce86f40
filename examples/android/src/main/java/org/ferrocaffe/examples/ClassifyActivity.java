package org.ferrocaffe.examples;

import android.app.Activity;
import android.content.Intent;
import android.graphics.Bitmap;
import android.os.Bundle;
import android.provider.MediaStore;
import android.widget.Button;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import org.ferrocaffe.FerrocaffeException;

/** A button that takes a photo, and then says what it shows. */
public final class ClassifyActivity extends Activity {
    /** Keeps the net off the main thread. Only it touches the namer. */
    private final ExecutorService worker = Executors.newSingleThreadExecutor();
    private PhotoNamer namer;
    private Button button;

    @Override
    protected void onCreate(Bundle state) {
        super.onCreate(state);
        button = new Button(this);
        button.setText("Take a photo");
        button.setOnClickListener(view -> startActivityForResult(new Intent(MediaStore.ACTION_IMAGE_CAPTURE), 0));
        setContentView(button);
    }

    @Override
    protected void onActivityResult(int request, int result, Intent data) {
        if (result == RESULT_OK && data != null && data.hasExtra("data")) {
            Bitmap photo = data.getParcelableExtra("data");
            worker.execute(() -> {
                String text = describe(photo);
                runOnUiThread(() -> button.setText(text));
            });
        }
    }

    private String describe(Bitmap photo) {
        try {
            if (namer == null) {
                namer = new PhotoNamer(getAssets());
            }
            return namer.name(photo);
        } catch (FerrocaffeException e) {
            return e.getMessage();
        }
    }

    @Override
    protected void onDestroy() {
        worker.execute(() -> {
            if (namer != null) {
                namer.close();
            }
        });
        worker.shutdown();
        super.onDestroy();
    }
}
