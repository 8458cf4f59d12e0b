<?xml version="1.0" encoding="UTF-8"?>
<!-- The broker that tests/support/pulsar_broker.py starts. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>meterbook.tests</groupId>
  <artifactId>pulsar-broker</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <repositories>
    <!-- Pulsar's own pom names this one. Nothing here needs it. -->
    <repository>
      <id>confluent</id>
      <url>file:///nowhere</url>
      <releases><enabled>false</enabled></releases>
      <snapshots><enabled>false</enabled></snapshots>
    </repository>
  </repositories>
  <dependencyManagement>
    <dependencies>
      <!-- The versions that Pulsar was built with. Maven's own choices do not fit together. -->
      <dependency>
        <groupId>org.apache.pulsar</groupId>
        <artifactId>pulsar</artifactId>
        <version>4.2.4</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>
  <dependencies>
    <dependency>
      <groupId>org.apache.pulsar</groupId>
      <artifactId>pulsar-broker</artifactId>
      <version>4.2.4</version>
    </dependency>
  </dependencies>
</project>
