<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="org.ferrocaffe.android">
    <uses-sdk android:minSdkVersion="26" />
    <!-- From Android 12 on, an app may load only those of a vendor's libraries that it names. -->
    <application>
        <uses-native-library android:name="libOpenCL.so" android:required="false" />
        <uses-native-library android:name="libGLES_mali.so" android:required="false" />
        <uses-native-library android:name="libmali.so" android:required="false" />
        <uses-native-library android:name="libPVROCL.so" android:required="false" />
    </application>
</manifest>
