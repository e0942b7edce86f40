<?xml version="1.0" encoding="UTF-8"?>
<!-- A Maven project that depends on the published artifacts. `./run consumers` adds its sources and runs it. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>example</groupId>
  <artifactId>consumer</artifactId>
  <version>1</version>

  <properties>
    <maven.compiler.release>8</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.ferrocaffe</groupId>
      <artifactId>ferrocaffe-core</artifactId>
      <version>${ferrocaffe.version}</version>
    </dependency>
    <!-- Only for code that was written for JavaCPP's Caffe. -->
    <dependency>
      <groupId>org.ferrocaffe</groupId>
      <artifactId>ferrocaffe-javacpp-legacy</artifactId>
      <version>${ferrocaffe.version}</version>
    </dependency>
  </dependencies>

  <build>
    <outputDirectory>out/classes</outputDirectory>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.13.0</version>
      </plugin>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
        <executions>
          <execution>
            <phase>compile</phase>
            <goals><goal>copy-dependencies</goal></goals>
            <configuration><outputDirectory>${project.basedir}/out/lib</outputDirectory></configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
