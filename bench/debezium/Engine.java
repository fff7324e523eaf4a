import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.connect.header.Header;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.storage.Converter;
import org.apache.kafka.connect.storage.SimpleHeaderConverter;
import org.apache.kafka.connect.storage.StringConverter;

/**
 * Debezium Engine with its outbox router, reading the slot and publication named "debezium".
 *
 * <p>Arguments: the database's URL, how many events to expect, a converter, and Kafka's address or
 * "-" to only check their order. It prints the seconds from the first event to the last
 * acknowledgement, and its peak memory in MiB.
 */
final class Engine implements DebeziumEngine.ChangeConsumer<ChangeEvent<SourceRecord, SourceRecord>> {
  private final Map<Object, String> lastOfKey = new HashMap<>();
  private final SimpleHeaderConverter headers = new SimpleHeaderConverter();
  private final Converter keys;
  private final Converter values;
  private final KafkaProducer<byte[], byte[]> producer;
  private long left;
  private long began;

  private Engine(long count, String converter, String brokers) {
    left = count;
    keys = converter(converter, true);
    values = converter(converter, false);
    Map<String, Object> settings =
        Map.of("bootstrap.servers", brokers, "acks", "all", "batch.size", 262144, "linger.ms", 5);
    ByteArraySerializer bytes = new ByteArraySerializer();
    producer = brokers.equals("-") ? null : new KafkaProducer<>(settings, bytes, bytes);
  }

  private static Converter converter(String name, boolean forKeys) {
    Converter converter = name.equals("string") ? new StringConverter() : new JsonConverter();
    converter.configure(Map.of("schemas.enable", name.equals("json-with-schemas")), forKeys);
    return converter;
  }

  @Override
  public void handleBatch(
      List<ChangeEvent<SourceRecord, SourceRecord>> events,
      DebeziumEngine.RecordCommitter<ChangeEvent<SourceRecord, SourceRecord>> committer)
      throws InterruptedException {
    for (ChangeEvent<SourceRecord, SourceRecord> event : events) {
      began = began == 0 ? System.nanoTime() : began;
      send(event.value());
      committer.markProcessed(event);
      left--;
    }
    committer.markBatchFinished();
    if (left <= 0) {
      finish();
    }
  }

  /** Converts and sends as a Kafka Connect worker does. */
  private void send(SourceRecord event) {
    if (producer == null) {
      String previous = lastOfKey.put(event.key(), (String) event.value());
      if (previous != null && previous.compareTo((String) event.value()) >= 0) {
        Runtime.getRuntime().halt(1);
      }
      return;
    }
    String topic = event.topic();
    byte[] key = keys.fromConnectData(topic, event.keySchema(), event.key());
    byte[] value = values.fromConnectData(topic, event.valueSchema(), event.value());
    ProducerRecord<byte[], byte[]> record = new ProducerRecord<>(topic, key, value);
    for (Header header : event.headers()) {
      String name = header.key();
      record.headers().add(name, headers.fromConnectHeader(topic, name, header.schema(), header.value()));
    }
    producer.send(record);
  }

  private void finish() {
    if (producer != null) {
      producer.flush();
    }
    double seconds = (System.nanoTime() - began) / 1e9;
    try {
      String status = Files.readString(Path.of("/proc/self/status"));
      long peak = Long.parseLong(status.split("VmHWM:")[1].split("kB")[0].trim());
      System.out.println(seconds + " " + peak / 1024);
    } catch (java.io.IOException error) {
      throw new java.io.UncheckedIOException(error);
    }
    Runtime.getRuntime().halt(0);
  }

  public static void main(String[] arguments) {
    URI database = URI.create(arguments[0]);
    String[] login = database.getUserInfo().split(":");
    Properties settings = new Properties();
    String[] pairs = {
      "name=bench", "topic.prefix=bench",
      "connector.class=io.debezium.connector.postgresql.PostgresConnector",
      "offset.storage=org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
      "database.hostname=" + database.getHost(), "database.port=" + database.getPort(),
      "database.user=" + login[0], "database.password=" + login[1],
      "database.dbname=" + database.getPath().substring(1), "database.sslmode=disable",
      "plugin.name=pgoutput", "slot.name=debezium", "publication.name=debezium",
      "snapshot.mode=no_data", "max.batch.size=8192", "max.queue.size=32768", "poll.interval.ms=10",
      "transforms=outbox", "transforms.outbox.type=io.debezium.transforms.outbox.EventRouter",
    };
    for (String pair : pairs) {
      settings.setProperty(pair.split("=")[0], pair.split("=")[1]);
    }
    long count = Long.parseLong(arguments[1]);
    if (count == Long.MAX_VALUE) {
      settings.setProperty("offset.flush.interval.ms", "200");
    }
    Engine consumer = new Engine(count, arguments[2], arguments[3]);
    DebeziumEngine.create(Connect.class).using(settings).notifying(consumer).build().run();
    Runtime.getRuntime().halt(1);
  }
}
