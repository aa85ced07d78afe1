import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import org.flashmem.Conversation;
import org.flashmem.Engine;
import org.flashmem.FlashMemException.Status;
import org.flashmem.Model;
import org.flashmem.Request;
import org.flashmem.Sampling;

/**
 * Prints the tokens of a model with an encoder. Usage: Encoding PACKAGE MAX_TOKENS INPUT...
 *
 * <p>Each input is a file of raw values. A rank of 2 is one row of any length.
 */
public final class Encoding extends Checks {
  public static void main(String[] arguments) throws Exception {
    Model model = new Engine.Builder().build().load(new File(arguments[0]));
    Conversation chat = model.newConversation();
    Sampling sampling = new Sampling().maxTokens(Integer.parseInt(arguments[1]));
    fails(Status.INVALID_ARGUMENT, "has not run", () -> chat.generate(sampling));
    refuses("newRequest(\"encode\")", () -> chat.encode(model.newRequest("select")));
    Request inputs = model.newRequest("encode");
    for (int i = 2; i < arguments.length; i++) {
      byte[] bytes = Files.readAllBytes(Path.of(arguments[i]));
      var input = inputs.getInputs().get(i - 2);
      if (input.getShape().length == 2) {
        input.setSize(1, bytes.length / Long.BYTES);
      }
      input.getBytes().put(bytes);
    }
    chat.encode(inputs);
    chat.generate(sampling).forEach(piece -> {});
    System.out.println(Arrays.toString(chat.getTokens()));
  }
}
