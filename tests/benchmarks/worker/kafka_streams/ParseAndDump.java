// A Kafka Streams application that parses and dumps each record, exactly once, and keeps a count for each open stream.
// Its store is in memory and cached, which is the fastest kind. Run as: java ParseAndDump.java SERVERS PREFIX

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.processor.api.ContextualFixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

public class ParseAndDump {
    static final ObjectMapper JSON = new ObjectMapper();

    public static void main(String[] arguments) {
        String servers = arguments[0], prefix = arguments[1];
        StreamsBuilder builder = new StreamsBuilder();
        var store = Stores.inMemoryKeyValueStore("streams");
        builder.addStateStore(Stores.keyValueStoreBuilder(store, Serdes.String(), Serdes.Long()).withCachingEnabled());
        builder.<String, byte[]>stream(prefix + ".responses")
            .processValues(ChunkCounter::new, "streams")
            .to(prefix + ".openai-chat.responses");
        builder.<String, byte[]>stream(prefix + ".requests")
            .mapValues(ParseAndDump::parseAndDump)
            .to(prefix + ".anthropic.requests");

        Properties settings = new Properties();
        settings.put("application.id", prefix);
        settings.put("bootstrap.servers", servers);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.ByteArraySerde.class);
        settings.put("state.dir", prefix + "-state");
        new KafkaStreams(builder.build(), settings).start();
    }

    static byte[] parseAndDump(byte[] value) {
        try {
            return JSON.writeValueAsBytes(JSON.readTree(value));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static class ChunkCounter extends ContextualFixedKeyProcessor<String, byte[], byte[]> {
        @Override
        public void process(FixedKeyRecord<String, byte[]> record) {
            KeyValueStore<String, Long> counts = context().getStateStore("streams");
            if (record.value().length == 0) {
                counts.delete(record.key());
                context().forward(record);
                return;
            }
            Long count = counts.get(record.key());
            counts.put(record.key(), count == null ? 1 : count + 1);
            context().forward(record.withValue(parseAndDump(record.value())));
        }
    }
}
