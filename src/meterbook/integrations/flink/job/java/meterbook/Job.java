package meterbook;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.Writer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple3;
import org.apache.flink.configuration.CheckpointingOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.DeploymentOptions;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.core.execution.SavepointFormatType;
import org.apache.flink.core.fs.FileSystem;
import org.apache.flink.core.plugin.PluginUtils;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.ExceptionUtils;
import org.apache.kafka.clients.consumer.OffsetResetStrategy;
import org.apache.kafka.common.TopicPartition;

/**
 * Finds the repeats among Kafka's messages, and archives each message with its outcome. It knows
 * nothing of the catalog. Its spec comes as a line of standard input, since that holds passwords.
 */
public final class Job {
  private static final TypeInformation<Message> MESSAGES = TypeInformation.of(Message.class);
  private static final TypeInformation<Tuple3<String, Long, byte[]>> FILES =
      Types.TUPLE(Types.STRING, Types.LONG, Types.PRIMITIVE_ARRAY(Types.BYTE));

  private Job() {}

  public static void main(String[] arguments) {
    try (var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
      Spec spec = new ObjectMapper().readValue(input.readLine(), Spec.class);
      Configuration settings = Configuration.fromMap(spec.flink());
      FileSystem.initialize(settings, PluginUtils.createPluginManagerFromRootFolder(settings));
      JobClient job = build(spec, settings).executeAsync();
      if (settings.get(DeploymentOptions.TARGET).equals("local")) {
        job.getJobExecutionResult().exceptionally(Job::fail);
        // The input ends when the parent says so, or dies.
        input.transferTo(Writer.nullWriter());
        String savepoints = settings.get(CheckpointingOptions.SAVEPOINT_DIRECTORY);
        job.stopWithSavepoint(false, savepoints, SavepointFormatType.NATIVE).join();
      }
      System.exit(0);
    } catch (Exception error) {
      fail(error);
    }
  }

  private static <T> T fail(Throwable error) {
    Throwable cause = ExceptionUtils.stripCompletionException(error);
    while (cause.getCause() != null) {
      cause = cause.getCause();
    }
    if (cause.getMessage() == null) {
      error.printStackTrace();
    }
    System.out.println(cause.getMessage() == null ? cause : cause.getMessage());
    Runtime.getRuntime().halt(1);
    return null;
  }

  private static StreamExecutionEnvironment build(Spec spec, Configuration settings) {
    var flink = new StreamExecutionEnvironment(settings);
    DataStream<Message> read =
        flink.fromSource(source(spec), WatermarkStrategy.noWatermarks(), "read").uid("read");
    // By id first, so that a partition's messages with one id are never out of order.
    DataStream<Message> byId = identify(read, Keys.ID, spec);
    DataStream<Message> byBoth = identify(byId.filter(Keys.REQUEST::isOf), Keys.REQUEST, spec);
    write(byId.filter(message -> !Keys.REQUEST.isOf(message)), Keys.ID, spec)
        .union(write(byBoth, Keys.REQUEST, spec))
        .transform("commit", Types.VOID, new CommitFiles(spec))
        .uid("commit")
        .setParallelism(1)
        .startNewChain();
    return flink;
  }

  private static DataStream<Message> identify(DataStream<Message> events, Keys keys, Spec spec) {
    String name = "identify by " + keys;
    return events
        .map(keys::putIn)
        .keyBy(keys)
        .transform(name, MESSAGES, new Identify(keys, spec))
        .uid(name);
  }

  private static DataStream<Tuple3<String, Long, byte[]>> write(
      DataStream<Message> messages, Keys after, Spec spec) {
    String name = "write after " + after;
    return messages.transform(name, FILES, new WriteFiles(spec.archive())).uid(name);
  }

  @SuppressWarnings("deprecation") // the connector takes no other type for a reset strategy
  private static KafkaSource<Message> source(Spec spec) {
    Map<TopicPartition, Long> offsets = new HashMap<>();
    spec.offsets()
        .forEach(
            (topic, its) ->
                its.forEach((number, at) -> offsets.put(new TopicPartition(topic, number), at)));
    Properties settings = new Properties();
    settings.putAll(spec.kafka());
    return KafkaSource.<Message>builder()
        .setProperties(settings)
        .setTopics(new ArrayList<>(spec.offsets().keySet()))
        // If Kafka has dropped a message that was never read, the job must stop and not skip it.
        .setStartingOffsets(OffsetsInitializer.offsets(offsets, OffsetResetStrategy.NONE))
        .setDeserializer(new Messages(spec.relay()))
        .build();
  }
}
