<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="org.ferrocaffe.android">
    <uses-sdk android:minSdkVersion="26" />
</manifest>
