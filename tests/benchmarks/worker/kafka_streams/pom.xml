<?xml version="1.0" encoding="UTF-8"?>
<!-- Never built. Maven only reads it, to fetch the jars that ParseAndDump.java runs on. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>milena</groupId>
  <artifactId>kafka-streams-peer</artifactId>
  <version>1</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-streams</artifactId>
      <version>4.2.2</version>
    </dependency>
  </dependencies>
</project>
